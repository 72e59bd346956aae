"""PSNR under real noise, and the largest shift of a CFA site's mean, for frame 0 of aligned DNG bursts.

    python benchmarks/real_noise.py BURST_DIRECTORY [BURST_DIRECTORY ...]

There is no ground truth. With A and B the means of two disjoint sets of the other frames,
mean((result - A) * (result - B)) estimates the squared error without their noise. Residual misalignment adds the same
amount to every method.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from common import print_rows

import rgbwfuse

METHODS = ("classical", "lite", "live")


def measure_burst(directory: Path, method: str | None) -> dict[str, str]:
    """Return the table cells of one burst. With `method` None they describe the noisy frame."""
    paths = sorted(directory.glob("*.dng"))
    frames = [rgbwfuse.read_frame(path) for path in paths]
    noisy, *others = (frame.bayer.astype(float) for frame in frames)
    result = noisy
    if method:
        with tempfile.TemporaryDirectory() as output_directory:
            rgbwfuse.fuse_files(paths[0], f"{output_directory}/result.dng", method)
            result = rgbwfuse.read_frame(f"{output_directory}/result.dng").bayer
    squared_error = np.mean((result - np.mean(others[0::2], 0)) * (result - np.mean(others[1::2], 0)))
    mean_shift = max(abs((result - noisy)[row::2, column::2].mean()) for row, column in np.ndindex(2, 2))
    return {
        f"{directory.name}: PSNR (dB)": f"{10 * np.log10(frames[0].levels.span ** 2 / squared_error):.2f}",
        f"{directory.name}: mean shift (DN)": f"{mean_shift:.2f}",
    }


if __name__ == "__main__":
    rows = []
    for method in (None, *METHODS):
        rows.append({"Method": method or "noisy input"})
        for directory in sys.argv[1:]:
            rows[-1] |= measure_burst(Path(directory), method)
    print_rows(rows)
