"""Estimate the noise of a frame or of a file."""

from rgbwfuse.datasets.frame_reader import read_frame
from rgbwfuse.estimation import noise as estimate
from rgbwfuse.sensor.frame import Frame, MosaicFrame, RgbwFrame
from rgbwfuse.sensor.noise import NoiseModel
from rgbwfuse.storage.files import File, PathLike


def estimate_noise(frame: Frame | File | PathLike) -> NoiseModel:
    """Return the noise that a method should remove: all in excess of the sensor's residual noise (`grain`).

    Defective pixels, and offsets that whole rows or columns share, are not counted. Noise that was clipped at black is
    given as it was before. The estimate uses the pixels alone, and never a DNG's NoiseProfile.

    Args:
        frame: A binned pair or a mosaic, or the path of a camera raw or of any other single file that `read_frame`
            takes. A few thousand pixels are enough, and a large frame is only sampled.

    Returns:
        The noise in the frame's DN. A frame with residual noise alone gives about zero.

    Example:
        >>> frame = rgbwfuse.read_frame("B.bin", "C.bin")
        >>> 8 < estimate_noise(frame).shot < 16
        True
    """
    return estimate.estimate_noise(frame if isinstance(frame, RgbwFrame | MosaicFrame) else read_frame(frame))
