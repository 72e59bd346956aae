"""Fusing, rendering and scoring on CUDA give the CPU's results."""

import pytest
import torch

import rgbwfuse
from rgbwfuse.metrics.protocol import compute_metrics
from tests.device_comparisons import FRAME_COMPARISONS, forbid_synchronization
from tests.support import PROFILE, assert_scores, make_sensor, make_synthetic_pair

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize("compare", FRAME_COMPARISONS)
def test_cuda_results_equal_cpu_results(compare):
    differences = list(compare(CUDA, width=1280, height=256))  # two tiles of the ISP and of LPIPS
    assert differences
    assert [difference for difference in differences if not difference.is_acceptable] == []


def test_rendering_and_the_metrics_do_not_synchronize():
    scorer, sensor = rgbwfuse.Scorer(device=CUDA), make_sensor()
    scorer.score(*make_synthetic_pair(), PROFILE)  # uploads DemosaicNet
    with forbid_synchronization(CUDA):
        prediction, target = (scorer.render_frame(frame, PROFILE, sensor) for frame in make_synthetic_pair())
        metrics = compute_metrics([prediction], target, sensor.levels, scorer._network)
    assert metrics.device == CUDA


def test_a_submission_gets_the_cpu_scores_and_a_report(dataset, submission, tmp_path):
    expected = rgbwfuse.score(submission, dataset, scorer=rgbwfuse.Scorer(device="cpu"))
    actual = rgbwfuse.score(submission, dataset, tmp_path, scorer=rgbwfuse.Scorer(device=CUDA))
    assert_scores(
        *({name.removesuffix("-unofficial"): x for name, x in run.mean.items()} for run in (actual, expected))
    )
    assert (tmp_path / "report.html").exists()
