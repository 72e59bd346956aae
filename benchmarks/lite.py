"""The model card's results on a test set: lite with grain, flips and reduced precision, and any other checkpoints."""

import tempfile
from pathlib import Path

import click
from common import print_rows

import rgbwfuse
from rgbwfuse.inference.classical import interpolate_to_bayer


def export_precisions(directory: Path, sensor: rgbwfuse.Sensor) -> dict[str, Path]:
    """Int8 is calibrated on simulated frames, never on the test set. An export that fails its check has no row."""
    for precision in ("float32", "float16", "int8", "int8-symmetric"):
        try:
            rgbwfuse.export("lite", directory / f"{precision}.onnx", sensor=sensor, precision=precision)
        except rgbwfuse.RgbwError as error:
            click.echo(error, err=True)
    return {f"ONNX {path.stem}": path for path in sorted(directory.glob("*.onnx"))}


@click.command(help=__doc__)
@click.argument("test_set")
@click.argument("checkpoints", nargs=-1)
def main(test_set: str, checkpoints: tuple[str, ...]) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        cases = {"classical": {"method": "classical"}, "lite": {}, "--tta": {"method": rgbwfuse.load_fuser(tta=True)}}
        sensor = rgbwfuse.read_dataset(test_set).sensor
        if sensor.binned:
            cases |= {f"--grain {amount}": {"grain": amount} for amount in (0.5, 1)}
        else:
            cases = {"interpolation": {"method": interpolate_to_bayer}} | cases
        cases |= {name: {"method": method} for name, method in export_precisions(directory, sensor).items()}
        cases |= {name: {"method": name} for name in checkpoints}
        rows = []
        for name, options in cases.items():
            rgbwfuse.fuse_dataset(test_set, directory / "out", force=True, **options)
            result = rgbwfuse.score(directory / "out", test_set)
            rows.append(
                {
                    "Method": name,
                    **{f"PSNR {gain} dB": mean["PSNR"] for gain, mean in result.by_gain.items()},
                    **result.mean,
                }
            )
    print_rows(rows)


if __name__ == "__main__":
    main()
