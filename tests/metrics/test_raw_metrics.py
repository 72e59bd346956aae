"""The batched KLD and M4 give the scorer's values."""

import numpy as np
import pytest
import torch

import rgbwfuse
from rgbwfuse.api.raw_metrics import batch_kld, batch_m4
from tests.support import PROFILE, make_sensor, make_synthetic_pair

PROFILES = [PROFILE, rgbwfuse.ColorProfile(2.1, 1.2)]
GAINS, CCM = (torch.tensor(np.stack([getattr(profile, name) for profile in PROFILES])) for name in ("gains", "ccm"))


def make_batches():
    """Return two normalized predictions, which are not whole DN and exceed the levels, and their ground truth."""
    generator = torch.Generator().manual_seed(0)
    truth = torch.tensor(make_synthetic_pair(64, 48)[1] / 640, dtype=torch.float32).view(2, 1, 32, 48) - 0.1
    return truth + 0.08 * torch.randn(truth.shape, generator=generator), truth


@pytest.mark.parametrize("sensor", [make_sensor(), make_sensor("RGGB", 255.5, 4095)], ids=["challenge", "12-bit"])
def test_each_frame_gets_the_scorers_values(sensor):
    result, truth = make_batches()
    pairs = zip(*(sensor.levels.to_codes(batch[:, 0].numpy()) for batch in (result, truth)), PROFILES, strict=True)
    expected = [rgbwfuse.Scorer().score(*pair, sensor) for pair in pairs]
    with torch.autocast("cpu"):
        kld = batch_kld(result.requires_grad_(), truth.double(), sensor)
        m4 = batch_m4(result, truth.double(), GAINS, CCM, sensor, pattern=sensor.pattern)
    assert kld.dtype == m4.dtype == torch.float32
    assert kld.tolist() == pytest.approx([scores.kld for scores in expected], abs=1e-6)
    assert m4.tolist() == pytest.approx([scores.m4 for scores in expected], abs=1e-3)


def test_frames_are_gbrg_for_every_sensor_as_in_the_loaders():
    scores = [batch_m4(*make_batches(), GAINS, CCM, make_sensor(pattern)) for pattern in ("GBRG", "RGGB")]
    assert scores[0].equal(scores[1])


def test_kld_has_the_official_value_of_the_formula_case():
    batches = [torch.tensor(make_sensor().levels.to_unit(frame))[None, None] for frame in make_synthetic_pair()]
    assert batch_kld(*batches).item() == pytest.approx(0.209232, abs=1e-6)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_only_a_frame_that_is_not_finite_gets_nan(value):
    result, truth = make_batches()
    result[1, 0, 3, 3] = value
    assert batch_kld(result, truth).isnan().tolist() == [False, True]
    assert batch_m4(result, truth, GAINS[0], CCM[0]).isnan().tolist() == [False, True]


@pytest.mark.parametrize(
    ("convert", "cause"),
    [
        (lambda frames: frames.expand(-1, 3, -1, -1), r"\(N, 1, H, W\)"),
        (lambda frames: frames * 1023, "scale"),
        (lambda frames: frames.int(), "float tensors"),
        (lambda frames: frames[..., :47], "must be even"),
    ],
)
def test_invalid_frames_are_rejected(convert, cause):
    frames = convert(make_batches()[1])
    with pytest.raises(rgbwfuse.RgbwError, match=cause):
        batch_kld(frames, frames)
    with pytest.raises(rgbwfuse.RgbwError, match=cause):
        batch_m4(frames, frames, GAINS, CCM)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"gains": CCM}, "`gains` must have"), ({"ccm": GAINS}, "`ccm` must have"), ({"backbone": "none"}, "backbone")],
)
def test_invalid_m4_options_are_rejected(options, cause):
    with pytest.raises(rgbwfuse.RgbwError, match=cause):
        batch_m4(*make_batches(), **{"gains": GAINS, "ccm": CCM} | options)
