import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import torch
from click.testing import CliRunner

import rgbwfuse
from rgbwfuse.cli import main
from rgbwfuse.networks.registry import NETWORKS
from rgbwfuse.storage.output_manifest import OUTPUT_MANIFEST_NAME

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
CROPS = SHARED / "mipi/RGBW_train_dataset_halfres"
MOSAICS = SHARED / "mipi/RGBW_train_dataset_fullres"
COMMAND = [sys.executable, "-m", "rgbwfuse"]
LEVELS = rgbwfuse.read_sensor("fusion").levels
GRAIN = rgbwfuse.read_sensor("fusion").frame_grain
PROFILE = rgbwfuse.ColorProfile(
    1.451, 1.502, ((2.152, -1.008, -0.145), (-0.266, 1.516, -0.25), (-0.111, -0.596, 1.707))
)
TOLERANCE = {"PSNR": 0.002, "SSIM": 5e-5, "LPIPS": 2e-4, "KLD": 1e-6, "M4": 0.02}
BASELINE_NAMES = [name for name in NETWORKS if name not in ("lite", "live", "large", "lite-v1")]
FAST_TRAINING_SETTINGS = {"steps": 4, "data.patch": 32, "data.batch": 4, "validation.patches": 0}


class OwnNet(torch.nn.Module):
    """A user's network, with dropout so that training draws random numbers."""

    def __init__(self, width=4, fail_at=None):
        super().__init__()
        layers = torch.nn.Conv2d(2, width, 3, padding=1), torch.nn.Dropout(0.1), torch.nn.Conv2d(width, 1, 1)
        self.body, self.fail_at, self.calls = torch.nn.Sequential(*layers), fail_at, 0

    def forward(self, bayer, white):
        self.calls += 1
        return bayer + self.body(torch.cat([bayer, white], 1)) * (float("nan") if self.calls == self.fail_at else 0.01)


def run_cli(*arguments, stream="stdout"):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return getattr(result, stream)


def run_cli_expecting_error(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code != 0
    return result.stderr


def run_cli_subprocess(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


def as_options(settings):
    return [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]


def make_synthetic_pair(height=96, width=128):
    y, x = np.mgrid[:height, :width]
    truth = 64 + (x * x // 7 + y * y // 5 + x * y // 11) % 600
    return (truth + (31 * x + 17 * y + x * y) % 23 - 11).astype(np.uint16), truth.astype(np.uint16)


def assert_scores(actual, expected):
    for name, value in expected.items():
        assert abs(actual[name] - value) <= TOLERANCE[name], name


def copy_directory(source, target):
    return Path(shutil.copytree(source, target))


def write_zip(directory, target, prefix="", extra=None):
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(directory.rglob("*.*")):
            archive.write(path, prefix + str(path.relative_to(directory)))
        for name, content in (extra or {}).items():
            archive.writestr(name, content)
    return target


def read_directory_files(directory):
    """Every file but the hidden list of what rgbwfuse wrote."""
    files = (path for path in directory.rglob("*") if path.is_file() and path.name != OUTPUT_MANIFEST_NAME)
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def strip_scene_tags(directory):
    """Give a synthesized set the challenge's plain names, as if it came from elsewhere."""
    for path in list(directory.rglob("*res*.*")):
        path.rename(path.with_name(re.sub(r"_[a-z]{6}(_(half|full)res)", r"\1", path.name)))
    (directory / OUTPUT_MANIFEST_NAME).unlink()
    return directory


def make_sensor(pattern="GBRG", black=64, white=1023):
    return rgbwfuse.read_sensor("fusion").with_pattern(pattern).with_levels(rgbwfuse.RawLevels(black, white))


def compute_raw_psnr(result, truth):
    return 10 * np.log10(959**2 / np.mean((result.astype(float) - truth) ** 2))
