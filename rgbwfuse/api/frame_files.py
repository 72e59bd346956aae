"""Read and write raw frames of a sensor that is given as a `Sensor`, a preset name or a path."""

from rgbwfuse.arrays import Array, RawImage, as_array
from rgbwfuse.datasets.sensor_resolution import SensorLike, resolve_sensor
from rgbwfuse.formats import raw
from rgbwfuse.formats.dng import encode_dng
from rgbwfuse.sensor.color import ColorProfile
from rgbwfuse.storage.atomic_write import write_file
from rgbwfuse.storage.files import File, PathLike


def read_bin(source: File | PathLike, sensor: SensorLike = None) -> RawImage:
    """Read one raw frame.

    Args:
        source: A `.bin` file, a dump without a header, a single-channel PNG, TIFF or PGM, or an `.npy` file.
        sensor: Its white level is checked, and its `dump` is the layout of a file without a header. By default the
            challenge's sensor.

    Returns:
        (H, W) uint16 raw values of the active area, as stored.

    Example:
        >>> read_bin("B.bin").dtype
        dtype('uint16')
    """
    return raw.read_raw_values(File.of(source), resolve_sensor(sensor))


def write_bin(path: PathLike, frame: Array, sensor: SensorLike = None) -> None:
    """Write one frame as a `.bin` file, replacing any file at `path`.

    Args:
        path: The output path.
        frame: (H, W) raw values in DN. They are rounded, and clipped to 0..white. Values in other units are rejected.
        sensor: The source of the black and white levels. By default the challenge's sensor.

    Example:
        >>> write_bin("flat.bin", [[64.4, 64.6], [-3, 1030]])
        >>> read_bin("flat.bin").tolist()
        [[64, 65], [0, 1023]]
    """
    raw.write_bin(path, frame, resolve_sensor(sensor))


def write_dng(path: PathLike, bayer: RawImage, profile: ColorProfile, sensor: SensorLike = None) -> None:
    """Write a Bayer frame as a DNG with its pixels unchanged, replacing any file at `path`.

    Args:
        path: The output path.
        bayer: (H, W) raw values in DN.
        profile: The scene's white balance and color matrix.
        sensor: The source of the Bayer pattern and the levels. By default the challenge's sensor.

    Example:
        >>> write_dng("frame.dng", rgbwfuse.read_bin("B.bin"), rgbwfuse.read_profile("scene.xml"))
        >>> str(rgbwfuse.read_raw("frame.dng").pattern)
        'GBRG'
    """
    write_file(path, encode_dng(as_array(bayer), profile, resolve_sensor(sensor)))
