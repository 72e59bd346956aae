"""Time lite and classical, noise estimation included, against the paper-size dual-branch network in eager torch."""

from functools import partial

import torch
from common import make_noisy_frame, measure_seconds, print_rows

import rgbwfuse

frame = make_noisy_frame()
network = rgbwfuse.build_network("dual-branch", "paper").eval()
planes = [torch.from_numpy(frame.levels.to_unit(plane))[None, None] for plane in (frame.bayer, frame.white)]
with torch.no_grad():
    times = {"dual-branch, paper size": measure_seconds(partial(network, *planes))}
for method in ("classical", "lite"):
    times[method] = measure_seconds(partial(rgbwfuse.fuse, frame, method=method, device="cpu"), repeats=7)
mosaic = make_noisy_frame(track="rgbw-remosaic")
for method in ("classical", "lite"):
    times[f"{method}, remosaic"] = measure_seconds(
        partial(rgbwfuse.fuse, mosaic, method=method, device="cpu"), repeats=7
    )
slowest = max(times.values())
print_rows(
    [
        {"Method": name, "Seconds": f"{time:.3f}", "Times faster": f"{slowest / time:.0f}"}
        for name, time in times.items()
    ]
)
