"""`view` and `calibrate` take gains from `frames.csv`."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import rgbwfuse
from tests.formats.dng_builder import add_noise, read_tags, write_test_dng
from tests.support import run_cli_expecting_error

SHAPE = (128, 160)
BAYER_SENSOR = rgbwfuse.Sensor("RGGB", 64, 1023)
SENSOR = replace(BAYER_SENSOR, black_levels=(rgbwfuse.BlackLevel(64, gain=0), rgbwfuse.BlackLevel(80, gain=24)))


@pytest.fixture(autouse=True)
def _enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_manifest(gain_by_path):
    rows = "".join(f"{path},{gain}\n" for path, gain in gain_by_path.items())
    Path("frames/frames.csv").write_text("path,gain_db\n" + rows)


def write_sweep(suffix=".bin", gain=24):
    """Write two captures at each of five light levels, and return `gain` by path."""
    paths = []
    for level in (0, 30, 100, 250, 500):
        for repeat in (0, 1):
            paths.append(f"{level or 'dark'}/take{gain}_{repeat}{suffix}")
            noisy = add_noise(np.full(SHAPE, float(level)), seed=level + repeat)
            if suffix == ".dng":
                write_test_dng(Path("frames", paths[-1]), noisy, ISOSpeedRatings=("H", 1, 100 * gain))
            else:
                rgbwfuse.write_bin(Path("frames", paths[-1]), noisy)
    return dict.fromkeys(paths, gain)


@pytest.mark.parametrize("name", ["a.bin", "a_0db.bin"])
@pytest.mark.parametrize("is_directory", [True, False])
def test_view_uses_the_black_level_of_the_declared_gain(name, is_directory):
    rgbwfuse.write_bin(f"frames/{name}", np.full(SHAPE, 200))
    write_manifest({name: 24})
    (output,) = rgbwfuse.view("frames" if is_directory else f"frames/{name}", "out", format="dng", sensor=SENSOR)
    assert read_tags(output)["BlackLevel"] == 80


def test_view_rejects_a_gain_that_no_frame_would_use():
    rgbwfuse.write_bin("frames/a.bin", np.full(SHAPE, 200))
    write_manifest({"a.bin": 24})
    with pytest.raises(rgbwfuse.RgbwError, match=r"have none in frames\.csv"):
        rgbwfuse.view("frames", "out", sensor=SENSOR, gain=0)


@pytest.mark.parametrize("suffix", [".bin", ".dng"])
def test_calibrate_groups_captures_by_their_declared_gains(suffix):
    write_manifest(write_sweep(suffix, 12) | write_sweep(suffix, 24))
    assert list(rgbwfuse.calibrate("frames", repeats=True, sensor=BAYER_SENSOR).gains) == [12, 24]


def test_calibrate_names_a_capture_that_the_manifest_omits():
    gain_by_path = write_sweep()
    del gain_by_path["dark/take24_0.bin"]
    write_manifest(gain_by_path)
    assert "take24_0.bin: has no gain in frames.csv" in run_cli_expecting_error("calibrate", "frames", "--repeats")
