import numpy as np
import pytest
import torch

from rgbwfuse import RawLevels
from rgbwfuse.inference.planes import normalize_crop, quantize_crop
from rgbwfuse.kernels import elementwise, verification
from rgbwfuse.sensor.layout import pad_mosaic

LEVELS = RawLevels(4096.25, 65535)


@pytest.fixture(params=[True, False], ids=["compiled", "eager"])
def _kernel_mode(request, monkeypatch):
    calls, run_kernel = [], elementwise._run_kernel
    monkeypatch.setenv("RGBWFUSE_WINOGRAD", str(int(request.param)))
    monkeypatch.setattr(elementwise, "_MIN_JIT_PIXELS", 0)
    monkeypatch.setattr(elementwise, "_run_kernel", lambda *arguments: calls.append(run_kernel(*arguments)))
    with torch.no_grad():
        yield
    assert bool(calls) == request.param
    assert not verification._failures


@pytest.mark.usefixtures("_kernel_mode")
@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
@pytest.mark.parametrize(("rows", "columns"), [((4, 20), (8, 24)), ((-3, 12), (-1, 37)), ((8, 40), (20, 64))])
def test_a_crop_equals_that_of_the_padded_and_normalized_plane(dtype, rows, columns):
    raw = np.random.default_rng(0).integers(0, 65536, (28, 52)).astype(dtype)
    expected = LEVELS.to_unit(pad_mosaic(raw, (16, 16), (16, 16), 4))
    expected = expected[16 + rows[0] : 16 + rows[1], 16 + columns[0] : 16 + columns[1]]
    actual = normalize_crop(torch.from_numpy(raw), (slice(*rows), slice(*columns)), LEVELS, 4)
    assert np.array_equal(actual[0, 0], expected)


@pytest.mark.usefixtures("_kernel_mode")
@pytest.mark.parametrize("width", [16, 17, 47])
def test_quantization_rounds_halves_to_even_clips_and_writes_only_the_crop(width):
    levels = RawLevels(32767, 65535)
    normalized = np.random.default_rng(0).integers(-80000, 80000, (9, width)).astype(np.float32) / 2**16
    out = torch.from_numpy(np.full((11, width + 2), 7, np.uint16))
    quantize_crop(torch.from_numpy(normalized), out[1:-1, 1:-1], levels)
    assert np.array_equal(out, np.pad(levels.to_codes(normalized), 1, constant_values=7))
