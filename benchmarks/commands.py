"""Measure the time and peak memory of each command as a whole process, on one scene at one gain, with a cold cache.

Set RGBWFUSE_ALEXNET, or AlexNet is downloaded.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import click
from common import COMMAND, make_noisy_clip, make_noisy_frame, make_tiled_photo, measure_process, print_rows

import rgbwfuse
from rgbwfuse.cli.common import parse_size
from rgbwfuse.formats.image import encode_image
from rgbwfuse.formats.raw import encode_bin

_CLIP_FRAME_COUNT = 10


def write_inputs(directory: Path, width: int, height: int) -> None:
    """Write a photograph, a RAW10 dump with its sensor file, and a clip, each for a fused frame of this size."""
    (directory / "photo.png").write_bytes(encode_image(make_tiled_photo(2 * width, 2 * height)))
    dump_format = rgbwfuse.DumpFormat((2 * width, 2 * height), "raw10")
    mosaic = make_noisy_frame(2 * width, 2 * height, track="rgbw-remosaic").mosaic
    (directory / "dump.raw").write_bytes(dump_format.pack(mosaic))
    rgbwfuse.write_sensor(directory / "camera.toml", replace(rgbwfuse.read_sensor("fusion"), dump=dump_format))
    clip = make_noisy_clip(width, height, _CLIP_FRAME_COUNT)
    for index, name in enumerate(("clip_DbinB.bin", "clip_DbinC.bin")):
        (directory / name).write_bytes(b"".join(encode_bin(frame.planes[index], frame.levels) for frame in clip))


# In order, since later commands read the outputs of earlier ones.
_ARGUMENTS = {
    "synth": "synth photo.png --out dataset --gains 42",
    "calibrate": "calibrate dataset",
    "fuse": "fuse dataset --out submission",
    "fuse, a RAW10 mosaic to DNG": "fuse dump.raw --sensor camera.toml --out fused.dng",
    f"fuse, {_CLIP_FRAME_COUNT} frames to MP4": "fuse clip_DbinB.bin clip_DbinC.bin --video --out clip.mp4",
    "check": "check submission --inputs dataset",
    "view": "view submission --info dataset --out images",
    "score": "score submission --truth dataset",
    "rank, with the report": "rank submission --truth dataset --out ranking",
    "--help": "--help",
}


@click.command(help=__doc__)
@click.option("--frame", "size", default="1800x1200", callback=parse_size, metavar="WxH", help="Fused frame size.")
def main(size: tuple[int, int]) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        write_inputs(directory, *size)
        for index, (label, arguments) in enumerate(_ARGUMENTS.items()):
            run = measure_process(*COMMAND, *arguments.split(), cache=directory / f"cache-{index}", cwd=directory)
            rows.append({"Command": label, "Seconds": f"{run.seconds:.1f}", "Peak GB": f"{run.peak_gb:.2f}"})
    print_rows(rows)


if __name__ == "__main__":
    main()
