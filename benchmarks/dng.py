"""Time and peak memory of `rgbwfuse fuse` on a 12 MP DNG, and on a binned pair of the same size.

python benchmarks/dng.py [REPEAT_COUNT]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from common import COMMAND, make_noisy_frame, measure_process, print_rows

import rgbwfuse

WIDTH, HEIGHT = 4000, 3000
ARGUMENTS = {"pair": ("B.bin", "C.bin", "--out", "out.bin"), "DNG": ("in.dng", "--out", "out.dng")}

if __name__ == "__main__":
    repeat_count = int(sys.argv[1]) if len(sys.argv) > 1 else 3
    with tempfile.TemporaryDirectory() as name:
        directory, (bayer, white) = Path(name), make_noisy_frame(WIDTH, HEIGHT).planes
        rgbwfuse.write_bin(directory / "B.bin", bayer)
        rgbwfuse.write_bin(directory / "C.bin", white)
        rgbwfuse.write_dng(directory / "in.dng", bayer, rgbwfuse.ColorProfile())
        runs = [
            [
                measure_process(*COMMAND, "fuse", *arguments, "--force", cwd=directory)[:2]
                for arguments in ARGUMENTS.values()
            ]
            for _ in range(repeat_count + 1)
        ]
    medians = np.median(runs[1:], 0)  # the first run fills the kernel cache
    print_rows(
        [
            {
                "Input": kind,
                "Seconds": f"{seconds:.2f}",
                "Ratio": f"{seconds / medians[0, 0]:.2f}",
                "Peak GB": f"{peak:.2f}",
            }
            for kind, (seconds, peak) in zip(ARGUMENTS, medians, strict=True)
        ]
    )
