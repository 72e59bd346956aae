"""From photographs to a hosted challenge."""

import csv
import importlib.util
import os
import subprocess
import sys
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import yaml

import rgbwfuse
from rgbwfuse.challenge.codabench import Phase
from rgbwfuse.formats.image import encode_image
from rgbwfuse.scoring.hosting import run_platform
from tests.challenge.test_split_groups import write_textures
from tests.support import ROOT, copy_directory, read_directory_files, run_cli, run_cli_expecting_error, write_zip

SPLIT = (70, 15, 15)
SECRET = "organiser/secret.txt"


@pytest.fixture(scope="module")
def challenge(tmp_path_factory, photos):
    directory = tmp_path_factory.mktemp("hosted") / "challenge"
    secret = directory.with_name("secret.txt")
    secret.write_text("0" * 64)  # so that every run of the tests sees the same scenes
    run_cli("synth", photos, "--out", directory, "--split", "70,15,15", "--secret", secret)
    return directory


@pytest.fixture(scope="module")
def many_photos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("many")
    for index in range(20):
        image = np.random.default_rng(index).integers(60, 200, (32, 32, 3), np.uint8)
        (directory / f"{index:02d}.png").write_bytes(encode_image(image))
    return directory


def list_scene_names(directory):
    return [scene.name for scene in rgbwfuse.read_dataset(directory).scenes]


def read_sources(challenge):
    with (challenge / "organiser/sources.csv").open(newline="") as stream:
        return {row["scene"]: row["source"] for row in csv.DictReader(stream)}


def build_and_unpack_bundle(directory, *arguments):
    run_cli("bundle", *arguments, "--out", directory / "b.zip")
    zipfile.ZipFile(directory / "b.zip").extractall(directory / "b")
    return directory / "b", yaml.safe_load((directory / "b/competition.yaml").read_text())


@pytest.mark.parametrize("sensor", ["fusion", "rgbw-remosaic", "quad-remosaic", "own"])
def test_a_split_withholds_the_truth_and_the_sources(sensor, many_photos, tmp_path):
    sensor = rgbwfuse.Sensor("WBWG/BWGW/WGWR/GWRW", 256, 4095) if sensor == "own" else rgbwfuse.read_sensor(sensor)
    names = rgbwfuse.synth(many_photos, tmp_path, sensor=sensor, split=SPLIT)
    parts = [list_scene_names(tmp_path / part) for part in ("train", "valid", "test")]
    assert list(map(len, parts)) == [14, 3, 3] and [name for part in parts for name in part] == names
    assert len({name.split("_")[1] for name in names}) == 20 and list(read_sources(tmp_path)) == names
    assert f"{sensor.task} dataset with truth" in rgbwfuse.check(tmp_path / "train")
    for part in ("valid", "test"):
        assert f"{sensor.task} dataset without truth" in rgbwfuse.check(tmp_path / part)
        assert rgbwfuse.read_dataset(tmp_path / part).sensor.levels == sensor.levels
        public, whole = read_directory_files(tmp_path / part), read_directory_files(tmp_path / "organiser" / part)
        assert public == {name: data for name, data in whole.items() if not name.startswith("GT_bayer")} != whole
    published = b"".join(
        data for part in ("train", "valid", "test") for data in read_directory_files(tmp_path / part).values()
    )
    assert (tmp_path / SECRET).read_bytes().strip() not in published and b".png" not in published


def test_the_photographs_and_the_seed_do_not_give_the_challenge(many_photos, tmp_path):
    directories = tmp_path / "real", tmp_path / "guess"
    real, guess = (rgbwfuse.synth(many_photos, directory, split=SPLIT) for directory in directories)
    assert not {name.split("_")[2] for name in real} & {name.split("_")[2] for name in guess}
    orders = [list(read_sources(directory).values()) for directory in directories]
    assert orders[0] != orders[1] and sorted(orders[0]) not in orders
    first, second = ({path.read_bytes() for path in directory.rglob("*res*.*")} for directory in directories)
    assert not first & second


def read_noise_field(directory, gain):
    """Return the noise of the test scene's Bayer frame."""
    whole = rgbwfuse.read_dataset(directory / "organiser/test")
    return (whole.frame(whole.scenes[0], gain).bayer - whole.truth(whole.scenes[0]).astype(float)).ravel()


def test_the_noise_is_drawn_anew_for_another_secret_or_other_settings(tmp_path):
    for index in range(3):  # so alike that the three scenes would show one noise field if they shared it
        (tmp_path / f"{index}.png").write_bytes(encode_image(np.full((128, 128, 3), 120 + index, np.uint8)))
    photos, fields = sorted(tmp_path.glob("*.png")), []
    for index, (gain, secret) in enumerate([(24, None), (30, tmp_path / "0" / SECRET), *[(24, None)] * 3]):
        rgbwfuse.synth(photos, tmp_path / str(index), gains=[gain], split=SPLIT, secret=secret)
        fields.append(read_noise_field(tmp_path / str(index), gain))
    assert np.abs(np.corrcoef(fields) - np.eye(5)).max() < 0.12


def test_the_secret_makes_the_run_repeatable(many_photos, tmp_path):
    first, again = tmp_path / "first", tmp_path / "again"
    run_cli("synth", many_photos, "--out", first, "--split", "70,15,15")
    before, order = read_directory_files(first), list(read_sources(first).values())
    run_cli("synth", many_photos, "--out", again, "--split", "70,15,15", "--secret", first / SECRET)
    assert "--force" in run_cli_expecting_error("synth", many_photos, "--out", first, "--split", "70,15,15")
    run_cli("synth", many_photos, "--out", first, "--split", "70,15,15", "--force")
    assert read_directory_files(again) == read_directory_files(first) == before
    rgbwfuse.synth(many_photos, first, split=SPLIT, secret=first / SECRET, seed=1, gains=[30], force=True)
    assert list(read_sources(first).values()) == order and read_directory_files(first)[SECRET] == before[SECRET]


def test_a_sources_own_scene_names_are_not_published(dataset, tmp_path):
    assert not set(rgbwfuse.synth(dataset, tmp_path, split=SPLIT)) & set(list_scene_names(dataset))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--split", "70,30"], "three fractions"),
        (["--split", "70,nan,15"], "three fractions"),
        (["--split", "most"], "70,15,15"),
        (["--split", "1,10,10", "--gains", "0,24"], "0 dB would be the held-out ground truth"),
        (["--split", "1,10,1"], "too few sources"),
        (["--split", "1,1,1", "--secret", "absent.txt"], "absent.txt: No such file"),
        (["--split", "1,1,1", "--secret", __file__], "is not a secret"),
        (["--secret", __file__], "needs --split"),
        (["--all-gains"], "needs --split"),
    ],
)
def test_a_bad_split_is_rejected(options, cause, photos, tmp_path):
    assert cause in run_cli_expecting_error("synth", photos, "--out", tmp_path / "out", *options)
    assert not list(tmp_path.iterdir())


def test_synth_and_bundle_each_print_one_summary_line(photos, tmp_path, real_alexnet):
    commands = {
        "4 frames at 24, 42 dB; noise: default profile mipi": [
            "synth",
            photos,
            "--out",
            tmp_path / "c",
            "--split",
            "1,1,1",
        ],
        "2 frames at 24, 42 dB": ["bundle", tmp_path / "c", "--out", tmp_path / "b.zip"],
    }
    for expected, command in commands.items():
        (summary,) = [line for line in run_cli(*command, stream="stderr").splitlines() if line.startswith("Sensor: ")]
        assert summary.endswith(expected)


@pytest.mark.slow
def test_the_bundle_scores_as_the_platform_would_and_leaks_no_truth(
    dataset, submission, tmp_path, empty_cache, real_alexnet
):
    rgbwfuse.synth(write_textures(tmp_path / "photos", 1), tmp_path / "validation")
    _, competition = build_and_unpack_bundle(tmp_path, tmp_path / "validation", "--test", dataset, "--show-test-scores")
    assert competition["version"] == 2 and "3.14" in competition["docker_image"]
    first, second = competition["phases"]
    assert first["start"] < first["end"] < second["start"] and first["execution_time_limit"] == 600
    assert not {"public_data", "starting_kit", "accepts_only_result_submissions"} & {*first, *second}
    for name in (competition["image"], competition["terms"], competition["pages"][0]["file"]):
        assert (tmp_path / "b" / name).stat().st_size
    task = competition["tasks"][second["tasks"][0]]
    program = tmp_path / "b" / task["scoring_program"]
    copy_directory(tmp_path / "b" / task["reference_data"], tmp_path / "input/ref")
    zipfile.ZipFile(write_zip(submission, tmp_path / "s.zip")).extractall(tmp_path / "input/res")

    def run_program(program, metadata, output, **environment):
        paths = {"python3": sys.executable, "$program": program, "$input": tmp_path / "input", "$output": output}
        command = yaml.safe_load((program / metadata).read_text())["command"]
        for name, path in paths.items():
            command = command.replace(name, str(path))
        output.mkdir()
        return subprocess.run(command.split(" "), capture_output=True, text=True, env=os.environ | environment)

    assert run_program(program, "metadata.yaml", tmp_path / "good", RGBWFUSE_ALEXNET="absent").returncode == 0
    written = read_directory_files(tmp_path / "good")
    assert set(written) == {"scores.txt", "scores.json", "detailed_results.html"}
    assert sum(map(len, written.values())) < 1500 and not empty_cache.exists()
    scores = yaml.safe_load(written["scores.txt"])
    assert scores == pytest.approx(rgbwfuse.score(submission, dataset).mean, abs=1e-4)
    assert set(scores) == {column["key"] for column in competition["leaderboards"][0]["columns"]}
    (tmp_path / "input/res/rgbw_002_halfres_42db.bin").unlink()
    for index, arguments in enumerate([(program, "metadata.yaml"), (ROOT / "metrics", "metadata")]):
        failed = run_program(*arguments, tmp_path / f"bad{index}")
        assert failed.returncode == 1 and "42db.bin is missing" in failed.stderr and "Traceback" not in failed.stderr
        assert set(read_directory_files(tmp_path / f"bad{index}")) == {"detailed_results.html"}


@pytest.mark.parametrize("sensor", ["fusion", "quad-remosaic"])
@pytest.mark.slow
def test_a_challenges_bundle_serves_participants_and_hides_test_scores(sensor, tmp_path, real_alexnet):
    challenge = tmp_path / "challenge"
    rgbwfuse.synth(write_textures(tmp_path / "photos", 7), challenge, sensor=sensor, split=(1, 3, 3))
    sets = {part: read_directory_files(challenge / part) for part in ("train", "valid", "test")}
    (challenge / "valid/notes.txt").write_text("not for participants")
    directory, competition = build_and_unpack_bundle(tmp_path, challenge)
    assert competition["leaderboards"][0]["submission_rule"] == "Force_Last"
    limits = [(phase["max_submissions_per_day"], phase["max_submissions"]) for phase in competition["phases"]]
    assert limits == [(3, 60), (3, 3)] and "3 submissions a day, 60 in all" in (directory / "overview.md").read_text()
    hidden = [challenge / SECRET, *(challenge / "organiser/test/GT_bayer").rglob("*.bin")]
    assert not {path.read_bytes() for path in hidden} & set(read_directory_files(directory).values())
    scores = {}
    for phase, parts in zip(competition["phases"], (["valid", "train"], ["test"]), strict=True):
        public, kit, input_directory = (
            directory / phase["public_data"],
            directory / phase["starting_kit"],
            tmp_path / parts[0],
        )
        assert {path.name: read_directory_files(path) for path in public.iterdir()} == {
            part: sets[part] for part in parts
        }
        assert {path.suffix for path in kit.iterdir()} == {".md", ".py", ".whl", ".zip"}
        assert "valid" in rgbwfuse.check(kit / "sample_submission.zip", public / parts[0])
        task = competition["tasks"][phase["tasks"][0]]
        copy_directory(directory / task["reference_data"], input_directory / "ref")
        zipfile.ZipFile(kit / "sample_submission.zip").extractall(input_directory / "res")
        assert len(read_directory_files(input_directory / "res")) == 3  # one gain for each scene
        assert (
            run_platform([str(input_directory), str(input_directory / "out")], directory / task["scoring_program"]) == 0
        )
        scores[parts[0]] = yaml.safe_load((input_directory / "out/scores.txt").read_text())
    expected = rgbwfuse.score(tmp_path / "valid/res", challenge / "organiser/valid").mean
    assert scores["valid"] == pytest.approx(expected) and scores["test"] == dict.fromkeys(expected, 0)
    next((input_directory / "res").glob("*42db.bin")).unlink()
    assert run_platform([str(input_directory), str(input_directory / "out")], directory) == 1
    assert b"42db.bin is missing" in read_directory_files(input_directory / "out").pop("detailed_results.html")
    assert not (input_directory / "out/scores.txt").exists()


def test_the_starting_kits_baseline_beats_the_inputs(challenge, tmp_path):
    script = ROOT / "rgbwfuse/challenge/kit/baseline.py.in"
    subprocess.run([sys.executable, script, challenge / "valid", tmp_path / "s.zip"], check=True)
    truth, scorer = challenge / "organiser/valid", rgbwfuse.Scorer("none")
    fused, noisy = (rgbwfuse.score(path, truth, scorer=scorer).mean for path in (tmp_path / "s.zip", truth / "input"))
    assert fused["PSNR"] > noisy["PSNR"] + 1


def test_a_bundle_that_would_leak_or_mislead_is_rejected(challenge, dataset, tmp_path, real_alexnet):
    out = ["--out", tmp_path / "b.zip"]
    assert "takes no --test" in run_cli_expecting_error("bundle", challenge, "--test", dataset, *out)
    assert "needs a test phase" in run_cli_expecting_error("bundle", dataset, "--show-test-scores", *out)
    corrupted = copy_directory(challenge, tmp_path / "corrupted")
    copy_directory(corrupted / "organiser/test/GT_bayer", corrupted / "test/GT_bayer")
    copy_directory(corrupted / "organiser/test", corrupted / "train/more")
    (corrupted / "train/more/sensor.toml").unlink()
    copy_directory(corrupted / "test/input", corrupted / "valid/input/more")
    message = run_cli_expecting_error("bundle", corrupted, *out)
    for cause in ("is truth among the inputs", "holds the held-out scene", "does not hold the scenes"):
        assert cause in message
    assert not (tmp_path / "b.zip").exists()


@pytest.mark.parametrize("track", ["dataset", "mosaics"])
def test_fifteen_full_scenes_fit_the_default_queue_and_more_are_warned_of(track, request, monkeypatch):
    warnings = []
    monkeypatch.setattr("rgbwfuse.progress.log.warning", lambda text, *values: warnings.append(text % values))
    truth = rgbwfuse.read_dataset(request.getfixturevalue(track))
    phase = Phase("Validation", truth, dict.fromkeys(range(15), (1200, 1800)), blind=False)
    assert phase.compute_time_limit() == 600 and not warnings
    assert replace(phase, shapes=dict.fromkeys(range(15), (3472, 4624))).compute_time_limit() > 2000
    assert "its own queue" in warnings[0]


def publish_package(index, name, version, requires=()):
    """Put an empty package on a local index."""
    wheel, info = f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    (index / name).mkdir(parents=True)
    (index / name / "index.html").write_text(f'<!doctype html><a href="{wheel}">{wheel}</a>')
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    with zipfile.ZipFile(index / name / wheel, "w") as archive:
        archive.writestr(
            f"{info}/METADATA", "\n".join(fields + [f"Requires-Dist: {requirement}" for requirement in requires])
        )
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")


@pytest.mark.slow
def test_a_plain_image_installs_no_cuda(tmp_path, monkeypatch):
    pytest.importorskip("pip")
    packages = {"torch": ["cuda"], "cuda": [], "lpips": ["torch"], "rich": ["ink"], "ink": []}
    for name, requires in packages.items():
        publish_package(tmp_path / "pypi", name, "3", requires)
    publish_package(tmp_path / "cpu", "torch", "2+cpu", ["sympy"])
    publish_package(tmp_path / "cpu", "sympy", "1")
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    settings = {"CONFIG_FILE": os.devnull, "INDEX_URL": (tmp_path / "pypi").as_uri(), "DISABLE_PIP_VERSION_CHECK": "1"}
    for name, value in settings.items():
        monkeypatch.setenv(f"PIP_{name}", value)
    program, target = copy_directory(ROOT / "rgbwfuse/challenge/kit", tmp_path / "program"), tmp_path / "target"
    requires = ["lpips>=1", "torch<4,>=2", "onnx; extra == 'export'"]
    requires += ["rich>=1; python_version >= '3'", "rich<1; python_version < '3'"]
    publish_package(tmp_path / "own", "rgbwfuse", "1", requires)
    next((tmp_path / "own").rglob("*.whl")).rename(program / "rgbwfuse-1-py3-none-any.whl")
    spec = importlib.util.spec_from_file_location("install", program / "install.py")
    spec.loader.exec_module(install := importlib.util.module_from_spec(spec))
    install.install_libraries(install.unpack_wheel(str(target)), str(target), (tmp_path / "cpu").as_uri())
    installed = {path.stem for path in target.glob("*.dist-info")}
    assert installed == {"rgbwfuse-1", "torch-2+cpu", "sympy-1", "lpips-3", "rich-3", "ink-3"}
