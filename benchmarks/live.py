"""The model card's video results: PSNR with and without history, and flicker, on clips with truth.

Each of CLIPS is an .npz of `bayer`, `white` and `truth` as (T, H, W) codes, with the `gains` and `ccm` to render them.
"""

from pathlib import Path

import click
import numpy as np
from common import print_rows

import rgbwfuse
from rgbwfuse.metrics.psnr import compute_psnr

_WARM_UP_FRAME_COUNT = 8  # frames that are fused but not scored


@click.command(help=__doc__)
@click.argument("clips", nargs=-1, type=Path, required=True)
@click.option("--method", default="live")
def main(clips: tuple[Path, ...], method: str) -> None:
    rows = []
    for path in clips:
        clip = np.load(path)
        profile = rgbwfuse.ColorProfile(*clip["gains"][::2].tolist(), tuple(map(tuple, clip["ccm"].tolist())))
        frames = list(map(rgbwfuse.RgbwFrame, clip["bayer"], clip["white"], strict=True))
        targets = clip["truth"][_WARM_UP_FRAME_COUNT:]
        results = {
            "lite": list(map(rgbwfuse.load_fuser("lite"), frames[_WARM_UP_FRAME_COUNT:])),
            "no history": list(map(rgbwfuse.load_fuser(method), frames[_WARM_UP_FRAME_COUNT:])),
            "live": list(map(rgbwfuse.Stream(method).fuse, frames))[_WARM_UP_FRAME_COUNT:],
        }
        images = {
            name: [rgbwfuse.render(frame, profile, demosaic="malvar") for frame in fused]
            for name, fused in (results | {"truth": targets}).items()
        }
        psnrs = {
            name: f"{np.mean(list(map(compute_psnr, images[name], images['truth'], strict=True))):.2f}"
            for name in results
        }
        flicker = {f"Flicker, {name}": rgbwfuse.flicker(results[name], targets, profile) for name in ("lite", "live")}
        rows.append({"Clip": path.stem, **psnrs, **flicker})
    print_rows(rows)


if __name__ == "__main__":
    main()
