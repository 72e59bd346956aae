"""Measure the noise of a dataset's inputs against its clean frames."""

from collections.abc import Sequence

from rgbwfuse.arrays import RawImage
from rgbwfuse.calibration.photon_transfer import PhotonTransferFit
from rgbwfuse.calibration.sweep import Calibration
from rgbwfuse.datasets.dataset import Dataset, Scene
from rgbwfuse.datasets.summary import log_summary
from rgbwfuse.errors import ErrorCollector, prefix_errors
from rgbwfuse.estimation.variance_fit import VarianceCurve
from rgbwfuse.formats.raw import read_raw_values
from rgbwfuse.progress import track_progress
from rgbwfuse.sensor.frame import convert_black_level
from rgbwfuse.sensor.noise import MeasuredOn

_MIN_PLOTTED_COUNT = 20  # pixels at one raw value


def _fit_photon_transfer(curve: VarianceCurve) -> PhotonTransferFit:
    signal, variance, count = curve.compute_points()
    mask = count >= min(_MIN_PLOTTED_COUNT, count.mean())
    model = curve.fit()
    return PhotonTransferFit(model, signal[mask], variance[mask], count[mask], curve.find_unclipped_points(model)[mask])


def calibrate_dataset(
    dataset: Dataset, requested_gains: Sequence[float] | None, measured_on: MeasuredOn | None
) -> Calibration:
    """Return the noise at each gain above 0 dB. The clean frame is the ground truth, or a mosaic's 0 dB input."""
    sensor, errors = dataset.sensor, ErrorCollector()
    gains = [gain for gain in requested_gains or dataset.input_gains if gain]
    if not gains:
        errors.append(f"{dataset.root}: holds no noisy frames; for repeated captures use `repeats`")
    dataset.check(errors, truth=sensor.binned, inputs=gains if sensor.binned else [0, *gains])
    errors.raise_if_any()
    curves: dict[float, VarianceCurve] = {gain: VarianceCurve(sensor.levels) for gain in gains}
    frame_count = len(dataset.scenes) * len(gains)
    log_summary(sensor, dataset.sensor_origin, frame_count, gains=gains, noise="measured against the clean frames")

    def read_input(scene: Scene, gain: float) -> RawImage:
        raw_values = read_raw_values(scene.colour[gain], sensor)
        return convert_black_level(raw_values, "bayer" if sensor.binned else "mosaic", sensor, gain, sensor.black)

    for scene in track_progress(dataset.scenes, "Measuring"):
        clean = dataset.truth(scene) if sensor.binned else read_input(scene, 0)
        for gain in gains:
            curves[gain].add_pair(clean, read_input(scene, gain))
    with prefix_errors(dataset.root):
        transfers = {gain: _fit_photon_transfer(curve) for gain, curve in curves.items()}
    return Calibration.from_fits(sensor, transfers, measured_on or ("binned" if sensor.binned else "single"))
