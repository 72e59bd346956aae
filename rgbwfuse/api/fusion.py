"""`fuse` and `Stream`, which also accept a sensor as a preset's name or a path."""

from rgbwfuse.arrays import ArrayOrTensor
from rgbwfuse.datasets.sensor_resolution import SensorLike, resolve_sensor
from rgbwfuse.inference import stream
from rgbwfuse.inference.fuser import Noise, apply_declared_noise, build_frame, run_fuser
from rgbwfuse.inference.loading import Method, resolve_fuser
from rgbwfuse.inference.planes import convert_like_input, move_frame
from rgbwfuse.runtime.device import Device
from rgbwfuse.sensor.frame import Frame


def fuse(
    bayer: ArrayOrTensor | Frame,
    white: ArrayOrTensor | None = None,
    method: Method = None,
    *,
    sensor: SensorLike = None,
    noise: Noise = None,
    gain: float | None = None,
    grain: float = 0.0,
    seed: int = 0,
    device: Device = None,
    skip_cfa_check: bool = False,
) -> ArrayOrTensor:
    """Return one clean Bayer frame. For files, see `fuse_files` and `fuse_dataset`.

    Args:
        bayer: (H, W) raw values of a binned Bayer frame or of an unbinned mosaic, as an array, tensor or lists; or a
            frame from `read_frame`.
        white: (H, W) raw values of the matching white frame. A constant one counts as absent, and a sensor with a
            Bayer CFA needs none.
        method: As for `load_fuser`. By default the shipped model.
        sensor: A `Sensor`, a preset's name or a `sensor.toml`. By default a frame's own, or else the challenge's in
            binned mode.
        noise: A `NoiseModel`, or a profile as `read_noise` takes it. By default the sensor's, or else estimated.
        gain: In dB, to select from a noise profile and from the sensor's `black_levels`.
        grain: Add grain with this multiple of the standard deviation of the sensor's residual noise.
        seed: The random seed of the grain.
        device: By default CUDA if present, else the CPU.
        skip_cfa_check: Do not compare pixel statistics with the sensor's CFA pattern.

    Returns:
        uint16 raw values with the pattern and levels of `sensor.get_output_sensor(gain)`.
        They are a tensor on the device of `bayer` if that is a tensor, and otherwise an array.
        A mosaic gives half its size in binned mode.

    Example:
        >>> frame = rgbwfuse.read_frame("B.bin", "C.bin")
        >>> fuse(frame.bayer, frame.white).shape == frame.bayer.shape
        True
    """
    sensor = None if sensor is None else resolve_sensor(sensor)
    frame = build_frame(bayer, white, sensor, check_cfa=not skip_cfa_check)
    fuser = resolve_fuser(method, frame.sensor, device)
    frame = apply_declared_noise(move_frame(frame, fuser.frame_device), noise, gain, fuser)
    return convert_like_input(run_fuser(fuser, frame, grain, seed), bayer)


class Stream(stream.Stream):
    """Fuse a video frame by frame, using the preceding frames. There is no look-ahead.

    It tracks changes of gain and exposure, and discards its history after a scene cut or a change of size. It keeps its
    buffers until it is deleted. One stream processes one clip at a time, from one thread at a time. With shipped
    weights, a frame whose white frame is absent or constant is denoised as a still, by `lite`.

    Args:
        method: "live", a checkpoint of it, or anything else that `load_fuser` takes, which then has no history.
        sensor: A `Sensor`, a preset's name or a `sensor.toml`. By default a frame's own, or else the challenge's.
        noise: A `NoiseModel`, or a profile as `read_noise` takes it. By default the sensor's, or else estimated.
        gain: In dB, to select from a noise profile and from the sensor's `black_levels`.
        device: By default CUDA if present, else the CPU.
        skip_cfa_check: Do not compare pixel statistics with the sensor's CFA pattern. Otherwise that is done for the
            first frame, and after `reset` or a change of size.

    Example:
        >>> stream, frame = Stream(), rgbwfuse.read_frame("B.bin", "C.bin")
        >>> [stream.fuse(frame.bayer, frame.white).dtype.name for _ in range(2)]
        ['uint16', 'uint16']
    """

    def __init__(
        self,
        method: Method = "live",
        sensor: SensorLike = None,
        *,
        noise: Noise = None,
        gain: float | None = None,
        device: Device = None,
        skip_cfa_check: bool = False,
    ) -> None:
        sensor = None if sensor is None else resolve_sensor(sensor)
        super().__init__(method, sensor, noise=noise, gain=gain, device=device, skip_cfa_check=skip_cfa_check)

    # The API reference lists only the members that a class defines itself.
    fuse = stream.Stream.fuse
    reset = stream.Stream.reset
