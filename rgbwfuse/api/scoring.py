"""The public scorer, which takes a preset's name or a path for its sensor."""

from rgbwfuse.arrays import RawImage
from rgbwfuse.datasets.sensor_resolution import SensorLike, resolve_sensor
from rgbwfuse.metrics.scores import Scores
from rgbwfuse.scoring import scorer
from rgbwfuse.sensor.color import ColorProfile


class Scorer(scorer.Scorer):
    """Scores frames as the challenge does. It holds the LPIPS network, so create one and reuse it.

    Args:
        lpips: "alex", which is official, "vgg" or "none". Scores from any but the official weights get other names.
        lpips_weights: The backbone's file. By default `RGBWFUSE_ALEXNET`, or else a download.
        device: By default CUDA if present, else the CPU.

    Example:
        >>> truth = rgbwfuse.read_bin("truth.bin")
        >>> Scorer("none").score(truth, truth, rgbwfuse.read_profile("scene.xml")).psnr
        80.0
    """

    def score(self, result: RawImage, truth: RawImage, profile: ColorProfile, sensor: SensorLike = None) -> Scores:
        """Return the scores of one frame.

        Args:
            result: The (H, W) Bayer prediction in DN.
            truth: The ground truth frame.
            profile: The scene's white balance and color matrix.
            sensor: Gives the frames' Bayer pattern and levels. By default the challenge's.
        """
        return self.score_frame(result, truth, profile, resolve_sensor(sensor))
