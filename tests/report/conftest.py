"""One browser of each kind and one report of each kind, shared by the tests of this package."""

import shutil

import numpy as np
import pytest

import rgbwfuse

from .browsers import start_chromium, start_firefox
from .pages import BROKEN, FIRST, NOISE_WEIGHTS, TEAMS


@pytest.fixture(scope="package")
def entries(tmp_path_factory, dataset):
    directory = tmp_path_factory.mktemp("entries")
    frames = rgbwfuse.read_dataset(dataset)
    for team, weight in zip(TEAMS, NOISE_WEIGHTS, strict=True):
        for scene in frames.scenes:
            for gain in frames.gains:
                mixed = (1 - weight) * frames.truth(scene) + weight * frames.frame(scene, gain).bayer
                rgbwfuse.write_bin(directory / team / f"{scene.name}_{gain}db.bin", np.rint(mixed).astype(np.uint16))
        readme = f"Parameters : 976232\nMultiply-adds per pixel : 26376\nRuntime per image [s] : {1 - weight}"
        (directory / team / "readme.txt").write_text(readme)
    shutil.copytree(directory / TEAMS[0], directory / TEAMS[1], dirs_exist_ok=True)
    (directory / f"{BROKEN}.zip").write_text("not a zip")
    return directory


@pytest.fixture(scope="package")
def full_report(tmp_path_factory, entries, dataset):
    out = tmp_path_factory.mktemp("full") / "a b#c"
    rgbwfuse.rank(sorted(entries.iterdir()), dataset, out, regions=[f"{FIRST}:11,9,40,30"], full_frames=True)
    return out / "report.html"


@pytest.fixture(scope="package")
def single_report(tmp_path_factory, submission, dataset):
    out = tmp_path_factory.mktemp("single")
    rgbwfuse.score(submission, dataset, out, scorer=rgbwfuse.Scorer("none"), regions=[f"{FIRST}:11,9,40,30"])
    return out / "report.html"


@pytest.fixture(scope="package")
def chromium_process():
    with start_chromium() as browser:
        yield browser


@pytest.fixture(scope="package")
def firefox_process(tmp_path_factory):
    with start_firefox(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


def check_for_errors(browser):
    browser.errors.clear()
    yield browser
    assert not browser.errors


@pytest.fixture
def chromium(chromium_process):
    yield from check_for_errors(chromium_process)


@pytest.fixture(params=["chromium", "firefox"])
def browser(request):
    yield from check_for_errors(request.getfixturevalue(f"{request.param}_process"))
