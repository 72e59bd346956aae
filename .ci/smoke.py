"""Use an installed rgbwfuse as a user would, through the command line, in the current (empty) directory."""

import json
import os
import struct
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np

SHARED = Path(__file__).resolve().parents[2] / "shared"
REPORTED = ("torch", "numpy", "scipy", "pillow", "imagecodecs", "tifffile", "rawpy", "onnxscript", "onnxruntime")
TOLERANCE = {"PSNR": 0.002, "SSIM": 5e-5, "LPIPS": 2e-4, "KLD": 1e-6, "M4": 0.02}
# From the organisers' scoring code, for the frames of `write_formula_case`.
FORMULA_SCORES = {
    "GBRG": {"PSNR": 32.985176, "SSIM": 0.991334, "LPIPS": 0.007740, "KLD": 0.209232, "M4": 56.267001},
    "RGGB": {"PSNR": 33.323204, "SSIM": 0.990485, "LPIPS": 0.010145, "KLD": 0.209232, "M4": 56.700363},
}
FORMULA_MATRIX = ((2.152, -1.008, -0.145), (-0.266, 1.516, -0.25), (-0.111, -0.596, 1.707))


def run_command(*arguments: object) -> str:
    """Run a command, and return what it printed. A failure ends the check."""
    words, started = list(map(str, arguments)), time.monotonic()
    output = subprocess.check_output([Path(sys.executable).with_name("rgbwfuse"), *words], text=True)
    print(f"{time.monotonic() - started:4.0f} s  rgbwfuse {' '.join(words)}", flush=True)
    return output


def check_scores(expected: dict[str, float], *arguments: object) -> None:
    """LPIPS and M4 are left out unless RGBWFUSE_ALEXNET names the weights, so that no download is needed."""
    if not os.environ.get("RGBWFUSE_ALEXNET"):
        expected = {name: expected[name] for name in ("PSNR", "SSIM", "KLD")}
        arguments = (*arguments, "--lpips", "none")
    actual = json.loads(run_command("score", *arguments, "--json"))
    for name, value in expected.items():
        if not abs(actual[name] - value) <= TOLERANCE[name]:
            sys.exit(f"{name} is {actual[name]}, not {value}")


def check_written(pattern: str) -> Path:
    """The first file that matches."""
    return min(Path().glob(pattern), default=None) or sys.exit(f"nothing was written to {pattern}")


def write_formula_case() -> None:
    """A dataset of one scene in `formula/`, and a submission for it in `result/`."""
    height, width = 96, 128
    y, x = np.mgrid[:height, :width]
    truth = 64 + (x * x // 7 + y * y // 5 + x * y // 11) % 600
    result = truth + (31 * x + 17 * y + x * y) % 23 - 11
    profile = {"r_gain": 1.451, "b_gain": 1.502}
    profile |= {f"ccm_{row}{column}": FORMULA_MATRIX[row][column] for row in range(3) for column in range(3)}
    elements = "".join(f"<{name}>{value}</{name}>" for name, value in profile.items())
    header = struct.pack("<HH", width, height)
    files = {
        "formula/GT_bayer/rgbw_001_halfres.bin": header + truth.astype("<u2").tobytes(),
        "formula/ImgInfo/rgbw_001_halfres.xml": f"<info>{elements}</info>".encode(),
        "result/rgbw_001_halfres_24db.bin": header + result.astype("<u2").tobytes(),
    }
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True)
        Path(name).write_bytes(content)


def main() -> None:
    print(f"Python {sys.version.split()[0]},", ", ".join(f"{name} {version(name)}" for name in REPORTED), flush=True)
    run_command("demo", "--out", "demo", "--minutes", 0.1)
    check_written("demo/**/report.html")
    write_formula_case()
    for pattern, expected in FORMULA_SCORES.items():
        check_scores(expected, "result", "--truth", "formula", "--pattern", pattern, "--gains", 24)
    if SHARED.is_dir():
        crops = SHARED / "mipi/RGBW_train_dataset_halfres"
        reference = json.loads((SHARED / "conformance/noisy_fusion_crops.json").read_text("utf-8"))
        check_scores(reference["mean"], crops / "input", "--truth", crops)
        raw = SHARED / "raw/colorchart.dng"
    else:
        run_command("view", "formula/GT_bayer", "--info", "formula", "--out", "raws", "--format", "dng")
        raw = check_written("raws/*.dng")
    run_command("synth", raw, "--out", "from-raw")
    check_written("from-raw/**/*.bin")
    # The demo has run the shipped weights for fusion.
    run_command("synth", "formula", "--out", "mosaics", "--track", "rgbw-remosaic", "--gains", 24)
    run_command("fuse", "mosaics", "--out", "remosaiced")
    pair = (check_written(f"from-raw/**/*42db_Dbin{plane}.bin") for plane in "BC")
    run_command("fuse", *pair, "--video", "--out", "clip.mp4")
    run_command("export", "lite", "--out", "lite.onnx")
    check_written("lite.onnx")


if __name__ == "__main__":
    main()
