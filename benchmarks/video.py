"""Time `Stream.fuse` on a panning clip of 1800x1200, beside `fuse` on one of its frames."""

import itertools
import timeit

import numpy as np
from common import make_noisy_clip, print_rows

import rgbwfuse

WARM_UP_COUNT = 3  # the calls in which kernels compile

clip, stream = [frame.planes for frame in make_noisy_clip()], rgbwfuse.Stream(device="cpu")
frames = itertools.cycle(clip + clip[-2:0:-1])
calls = {
    "fuse": (lambda: rgbwfuse.fuse(*clip[0], device="cpu"), 15),
    "Stream.fuse": (lambda: stream.fuse(*next(frames)), 200),
}
rows = []
for name, (call, count) in calls.items():
    seconds = timeit.repeat(call, number=1, repeat=WARM_UP_COUNT + count)[WARM_UP_COUNT:]
    median, tail = 1000 * np.percentile(seconds, [50, 99])
    rows.append({"Call": name, "Median, ms": f"{median:.1f}", "99th percentile, ms": f"{tail:.1f}"})
print_rows(rows)
