"""`rgbwfuse fuse`."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import click

import rgbwfuse
from rgbwfuse.cli import common
from rgbwfuse.progress import format_count


def _parse_noise(context: object, parameter: object, text: str | None) -> Any:
    try:
        shot, read = map(float, (text or "").split(","))
    except ValueError:
        return text
    return rgbwfuse.NoiseModel(shot, read)


@click.command()
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
@click.option(
    "--out",
    required=True,
    metavar="PATH",
    help="Output: a directory or .zip for a dataset; a .bin, .dng or .png for one capture; "
    "with --video, a directory, .zip or .mp4 preview.",
)
@click.option("--video", is_flag=True, help="Treat the inputs as clips: numbered frames or multi-frame dumps.")
@click.option(
    "--method",
    help="lite, live, classical, a checkpoint, FILE.onnx, or package.module:Class.  "
    "[default: lite; with --video, live]",
)
@common.weights_option
@common.network_settings_option
@click.option(
    "--noise",
    callback=_parse_noise,
    help="Noise model: SHOT,READ (variance = SHOT * signal + READ, in DN), mipi, mipi-binned or a noise.json.  "
    "[default: the sensor's profile, else estimated]",
)
@click.option(
    "--gain", type=float, metavar="DB", help="Gain of frames that state none, to look up noise and black level."
)
@click.option("--grain", default=0.0, help="Grain to add, in standard deviations of the 0 dB noise.  [default: 0]")
@click.option("--seed", default=0, show_default=True, help="Random seed of --grain.")
@click.option("--tta", is_flag=True, help="Test-time augmentation: average over CFA-preserving flips and transposes.")
@click.option("--fps", type=float, help="Frame rate of an .mp4 preview.  [default: 30]")
@click.option(
    "--cell", metavar="CFA", help="CFA pattern of dumps and arrays, such as RGGB, which needs no white frame."
)
@common.info_option
@common.device_option
@common.force_option
@common.gains_option
@common.add_sensor_options()
def fuse(inputs: tuple[str, ...], method: str | None, weights: str | None, video: bool, **options: Any) -> None:
    """Fuse noisy RGBW captures into clean Bayer frames.

    INPUT is a dataset (directory or zip), a mosaic, a camera raw, or a Bayer frame followed by its white frame.

    \b
    Examples:
      rgbwfuse fuse DATASET --out submission.zip
      rgbwfuse fuse DATASET --out results --method run/model.safetensors --tta
      rgbwfuse fuse DATASET --out results --method lite.onnx
      rgbwfuse fuse DATASET --out results --method mine:Net --weights last.ckpt
      rgbwfuse fuse B.bin C.bin --out fused.bin --black 256 --white 4095
      rgbwfuse fuse mosaic.raw --sensor sensor.toml --out fused.dng
      rgbwfuse fuse photo.dng --out denoised.dng
      rgbwfuse fuse bayer.npy --cell RGGB --black 256 --white 4095 --out a.dng
      rgbwfuse fuse CLIP --video --out frames
      rgbwfuse fuse B.raw C.raw --video --size 1800x1200 --out preview.mp4
    """
    from rgbwfuse.storage.files import is_directory_or_zip

    options["sensor"] = replace(options["sensor"], cell=options.pop("cell"))
    out, settings = options["out"], options.pop("settings")
    common.enable_local_imports()
    if video:
        for name in ("grain", "seed", "tta"):
            if options.pop(name):
                raise click.UsageError(f"--{name} is for stills; leave out either it or --video")
        common.configure_process()
        fuser = rgbwfuse.load_fuser(method or "live", weights, options["device"], settings=settings)
        seconds = rgbwfuse.fuse_video(inputs, method=fuser, **options)
    else:
        if options.pop("fps") is not None or Path(out).suffix.lower() == ".mp4":
            raise click.UsageError("--fps and an .mp4 are for the preview of a clip, so they need --video")
        is_dataset = len(inputs) == 1 and is_directory_or_zip(inputs[0])
        unused_option, required_input = ("info", "one capture") if is_dataset else ("gains", "a dataset")
        if options.pop(unused_option) is not None:
            raise click.UsageError(f"--{unused_option} is for {required_input}")
        common.configure_process()
        fuser = rgbwfuse.load_fuser(method, weights, options["device"], options.pop("tta"), settings=settings)
        if not is_dataset:
            sensor = rgbwfuse.fuse_files(inputs, method=fuser, **options)
            encoding = f"{sensor.pattern}, black {sensor.black:g}, white {sensor.white}"
            common.print_on_main_process(f"Wrote {out} ({encoding})")
            return
        seconds = rgbwfuse.fuse_dataset(inputs[0], method=fuser, **options)
    frame_count = format_count(len(seconds), "frame")
    common.print_on_main_process(f"Wrote {frame_count} to {out}, {fmean(seconds.values()):.3f} s each")
