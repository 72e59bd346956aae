"""Training on CUDA gives the CPU's results."""

import pytest
import torch

import rgbwfuse
from tests.device_comparisons import compare_training
from tests.support import FAST_TRAINING_SETTINGS

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize(("method", "sensor"), [("lite", "fusion"), ("lite", "rgbw-remosaic"), ("live", "fusion")])
@pytest.mark.parametrize(
    ("settings", "min_similarity"),
    [({}, 0.99), ({"cuda_graph": True}, 0.99), ({"cuda_graph": True, "precision": "bfloat16"}, 0.8)],
    ids=["eager", "graph", "graph-bfloat16"],
)
def test_cuda_steps_equal_cpu_steps(method, sensor, settings, min_similarity):
    differences = compare_training(CUDA, method, sensor, settings, min_similarity)
    assert [difference for difference in differences if not difference.is_acceptable] == []


def test_a_compiled_and_captured_run_validates_and_resumes(photos, tmp_path):
    settings = FAST_TRAINING_SETTINGS | {
        "compile": True,
        "cuda_graph": True,
        "precision": "auto",
        "data.reuse": 2,
        "data.workers": 2,
    }
    settings |= {"steps": 60, "validation.patches": 2}
    run = rgbwfuse.train("lite", tmp_path, photos, settings=settings, device=CUDA)
    assert run.best["PSNR"] > run.noisy["PSNR"] + 1
    assert sum(row["skipped_steps"] for row in run.log) == 0
    assert rgbwfuse.resume(tmp_path, settings={"steps": 64}, device=CUDA).step == 64
