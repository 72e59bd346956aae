"""The settings that determine how training patches are sampled."""

from typing import Annotated

from pydantic import Field

from rgbwfuse.sensor.noise import MAX_GAIN_DB
from rgbwfuse.simulation.readout import Probability
from rgbwfuse.storage.config import ConfigModel

_Gain = Annotated[float, Field(ge=0, le=MAX_GAIN_DB)]
_Factor = Annotated[float, Field(gt=0, le=100)]
_Zoom = Annotated[float, Field(ge=0.5, le=8)]
MAX_PATCH = 2048


class Sampling(ConfigModel):
    """How patches are sampled. A dataset with noisy frames supplies its gains and noise unless `noise` is set.

    Args:
        patch: The width and height of the result in pixels.
        frames: More than 1 gives clips of photographs with synthetic motion, for a recurrent network.
        noise: A preset or a profile file. By default the sensor's, or else "mipi".
        gains: In dB. By default 24 and 42, and for remosaic 0 too.
        gain_spread: Each gain moves by up to this many dB.
        variance: The range of a factor on the variance. By default 1, but 0.5 to 1 for fusion with the default noise.
        read_variance: The range of a further factor on read noise alone.
        poisson: Poisson shot noise instead of Gaussian.
        fresh: False takes a dataset's noisy frames as they are.
        noise_error: The relative error of the noise that a network is conditioned on.
        zoom: The range of sensor pixels to one pixel of a photograph.
        prefer_detail: Sample a photograph's detailed windows up to seven times as often as its flat ones.
        generated: The number of generated images of text, charts and edges to add.
        depth: The effective bit depth of 16-bit photographs, if it is below 16.

    Example:
        >>> Sampling(patch=96, gains=[12, 30]).gains
        (12.0, 30.0)
    """

    patch: Annotated[int, Field(ge=16, le=MAX_PATCH, multiple_of=2)] = 64
    frames: Annotated[int, Field(ge=1, le=64)] = 1
    noise: str | None = None
    gains: Annotated[tuple[_Gain, ...], Field(min_length=1)] | None = None
    gain_spread: _Gain = 0
    variance: tuple[_Factor, _Factor] | None = None
    read_variance: tuple[_Factor, _Factor] = (1, 1)
    poisson: bool = False
    fresh: bool = True
    noise_error: Probability = 0
    zoom: tuple[_Zoom, _Zoom] = (1, 2.5)
    prefer_detail: bool = False
    generated: Annotated[int, Field(ge=0, le=10_000)] = 0
    depth: Annotated[int, Field(ge=8, le=16)] | None = None
