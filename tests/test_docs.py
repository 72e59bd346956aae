"""Every command and Python example in the manual, with training cut short."""

import doctest
import logging
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest

import rgbwfuse
from tests.challenge.test_split_groups import write_textures
from tests.support import FAST_TRAINING_SETTINGS, LEVELS, ROOT, as_options, copy_directory, run_cli

PAGES = sorted(path for pattern in ("*.md", "[a-z]*/*.md") for path in ROOT.glob(pattern))
RELEASED_PAGES = sorted(ROOT.glob("tests/released/manual/*.txt"))
OUTPUT_OPTION = re.compile(r"--out (\S+)")
BLOCK = re.compile(r"(?:`(\w+\.(?:py|toml))`:\n\n)?```(sh|python|toml)\n(.*?)```", re.DOTALL)


def get_page_name(page):
    return str(page.relative_to(ROOT))


@pytest.fixture(scope="module")
def other_dataset(tmp_path_factory):
    """A dataset that shares no scene with `dataset`."""
    directory = tmp_path_factory.mktemp("other")
    rgbwfuse.synth(write_textures(directory / "photos", 1), directory / "dataset")
    return directory / "dataset"


@pytest.fixture
def workspace(tmp_path, monkeypatch, dataset, other_dataset, submission, photos, mosaics):
    directories = {"MOSAICS": mosaics} | {
        "DATASET": dataset,
        "TEST_SET": other_dataset,
        "photos": photos,
        "renders": photos,
        "references": photos,
    }
    directories |= {"team-b": submission, "team-c": submission, "INPUT/res": submission}
    directories |= {"INPUT/ref/img": dataset / "GT_bayer", "INPUT/ref/imgInfo": dataset / "ImgInfo"}
    for name, source in (directories | {name: ROOT / name for name in ("baselines", "isp", "metrics")}).items():
        copy_directory(source, tmp_path / name)
    scene = rgbwfuse.read_dataset(dataset).scenes[0]
    files = {"B.bin": scene.colour[42], "C.bin": scene.white[42], "truth.bin": scene.truth, "scene.xml": scene.info}
    for name, file in files.items():
        shutil.copy(file.label, tmp_path / name)
    for seed in range(2):
        capture = rgbwfuse.NoiseModel(2, 30).sample(rgbwfuse.read_bin(scene.truth), np.random.default_rng(seed), LEVELS)
        rgbwfuse.write_bin(tmp_path / f"captures/{seed}.bin", capture)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "docs/examples")
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def run_line(line):
    program, *arguments = shlex.split(line, comments=True)
    if "train" in arguments and "--resume" not in arguments:
        arguments += ["--minutes", "0.005"] if "--minutes" in arguments else as_options(FAST_TRAINING_SETTINGS)
    if program == "rgbwfuse":
        run_cli(*arguments)
    elif program == "make":  # these run the demo and this suite, so only their rules are checked
        subprocess.run([program, "--dry-run", *arguments], cwd=ROOT, check=True, capture_output=True)
    else:
        launcher = {"python": [], "torchrun": ["-m", "torch.distributed.run", "--local-addr=127.0.0.1"]}[program]
        process = subprocess.run([sys.executable, *launcher, *arguments], capture_output=True, text=True)
        assert process.returncode == 0, process.stderr


def find_code_blocks(page):
    return BLOCK.findall(page.read_text("utf-8"))


def list_blocks_to_run(page):
    """Return the code blocks of `page`. An earlier release's page omits the commands that today's pages run too.

    It keeps a block whose `--out` a later block names, and any that comes after a source file that it may import.
    """
    blocks = find_code_blocks(page)
    if page in PAGES:
        return blocks
    current_blocks = {block for current_page in PAGES for block in find_code_blocks(current_page)}
    if current_blocks.issuperset(blocks):
        return []

    def is_redundant(index):
        _, language, code = blocks[index]
        later_code = "".join(later_code for *_, later_code in blocks[index + 1 :])
        is_needed = any(name in later_code for name in OUTPUT_OPTION.findall(code))
        is_standalone = language == "sh" and not any(file for file, *_ in blocks[:index])
        return blocks[index] in current_blocks and is_standalone and not is_needed

    return [block for index, block in enumerate(blocks) if not is_redundant(index)]


@pytest.mark.parametrize("page", list(filter(list_blocks_to_run, PAGES + RELEASED_PAGES)), ids=get_page_name)
@pytest.mark.slow
def test_the_examples_run(page, workspace, submission, request):
    if "rgbwfuse bundle" in page.read_text("utf-8"):
        request.getfixturevalue("real_alexnet")
    if get_page_name(page) not in ("README.md", "tests/released/manual/README.txt"):
        shutil.make_archive("submission", "zip", submission)
    for file, language, code in list_blocks_to_run(page):
        if file:
            (workspace / file).write_text(code)
            sys.modules.pop((workspace / file).stem, None)  # another page may have defined a module of this name
        elif language == "python":
            exec(compile(code, get_page_name(page), "exec"), {})
        elif language == "sh":
            for line in code.splitlines():
                run_line(line)
            assert all((workspace / name).exists() for name in OUTPUT_OPTION.findall(code))


@pytest.mark.parametrize("name", rgbwfuse.__all__)
def test_every_public_name_has_an_example_that_runs(name, workspace, submission, request, monkeypatch):
    if name == "bundle":
        request.getfixturevalue("real_alexnet")
    for setting in ("handlers", "propagate", "level"):  # which `show_progress` changes
        monkeypatch.setattr(logging.getLogger("rgbwfuse"), setting, getattr(logging.getLogger("rgbwfuse"), setting))
    shutil.make_archive("submission", "zip", submission)
    public = getattr(rgbwfuse, name)
    names = vars(sys.modules[public.__module__]) | {"rgbwfuse": rgbwfuse}
    example, failures = doctest.DocTestParser().get_doctest(public.__doc__, names, name, None, None), []
    assert example.examples
    assert not doctest.DocTestRunner().run(example, out=failures.append).failed, "".join(failures)


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_the_links_lead_somewhere(page):
    for target, fragment in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not fragment or f"#-{fragment}\n" in path.read_text("utf-8").lower().replace(" ", "-"), fragment
