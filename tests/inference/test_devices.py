"""Fusing on an accelerator gives the CPU's results. Each test runs on a simulated device, and on CUDA if present."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch

import rgbwfuse
from rgbwfuse import NetworkFuser, NoiseModel, RgbwError, Stream
from rgbwfuse.inference import network_fuser
from rgbwfuse.sensor.black import BlackLevel
from tests.inference.simulated_device import DEVICE, SimulatedDevice
from tests.inference.test_stream import simulate_clip
from tests.support import make_sensor

NOISE = NoiseModel(6, 290)
CUDA_MARKS = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
FUSION, REMOSAIC = rgbwfuse.read_sensor("fusion"), rgbwfuse.read_sensor("rgbw-remosaic")
BAYER = rgbwfuse.Sensor("RGGB", 64, 1023)
BLACK_LEVEL = BlackLevel({"R": 66.5, "G": 64, "B": 70, "W": 61})
DEFECTS = {"bayer": [(0, 0), (10, 20), (12, 20), (8, 20)], "white": [(33, 7)]}


class Identity(torch.nn.Module):
    def forward(self, bayer, white, noise):
        return bayer


@pytest.fixture(params=[pytest.param(DEVICE, id="simulated"), pytest.param("cuda:0", id="cuda", marks=CUDA_MARKS)])
def device(request):
    return torch.device(request.param)


def enter_device(device):
    return SimulatedDevice() if device == DEVICE else nullcontext()


def make_planes(plane_count=2, shape=(70, 92), row_std=0, white=1023):
    """Return noisy planes of a gray scene, with a highlight that saturates at `white`."""
    rng, (rows, columns) = np.random.default_rng(0), np.indices(shape)
    light = 150 + 80 * np.sin(rows / 19) * np.cos(columns / 13) + 1200 * ((rows < 12) & (columns < 16))
    signal = 64 + light + rng.normal(0, row_std, (shape[0], 1))
    return [NOISE.sample(signal, rng, FUSION.levels).clip(0, white) for _ in range(plane_count)]


def upload_planes(planes, device):
    return [torch.from_numpy(plane).to(device) for plane in planes]


def assert_close(actual, expected):
    difference = np.abs(actual.astype(int) - expected)
    assert actual.dtype == np.uint16
    assert difference.max() <= 1
    assert difference.mean() < 0.02


CASES = {
    "fusion": (make_planes(), {}),
    "shifted-pattern": (make_planes(), {"sensor": make_sensor("GRBG")}),
    "remosaic": (make_planes(1, (70, 90)), {"sensor": REMOSAIC}),
    "binned-mosaic": (make_planes(1, (72, 96)), {}),
    "bayer": (make_planes(1), {"sensor": BAYER}),
    "detected-row-noise": (make_planes(shape=(96, 160), row_std=12), {}),
    "mosaic-row-noise": (make_planes(1, row_std=12), {"sensor": REMOSAIC, "noise": replace(NOISE, row=144)}),
    "defects": (make_planes(), {"sensor": replace(FUSION, stuck=DEFECTS)}),
    "black-levels": (make_planes(), {"sensor": replace(FUSION, black_levels=[BLACK_LEVEL])}),
    "low-white-level": (make_planes(white=900), {}),
    "grain": (make_planes(), {"grain": 1}),
}


@pytest.mark.parametrize("case", CASES)
def test_tensors_are_fused_as_on_the_cpu(device, case):
    planes, options = CASES[case]
    expected = rgbwfuse.fuse(*planes, device="cpu", **options)
    with enter_device(device):
        fused = rgbwfuse.fuse(*upload_planes(planes, device), device=device, **options)
        assert fused.device == device
        assert_close(fused.cpu().numpy(), expected)


@pytest.mark.parametrize(("method", "tta"), [("lite", False), ("lite", True), ("classical", False)])
def test_arrays_are_fused_as_on_the_cpu(device, method, tta):
    planes = make_planes(shape=(34, 50))
    expected = rgbwfuse.fuse(*planes, rgbwfuse.load_fuser(method, device="cpu", tta=tta))
    with enter_device(device):
        assert_close(rgbwfuse.fuse(*planes, rgbwfuse.load_fuser(method, device=device, tta=tta)), expected)


@pytest.mark.parametrize("use_tensors", [False, True])
def test_a_stream_equals_that_on_the_cpu(device, use_tensors):
    clip = [frame.planes for frame, _ in simulate_clip(frames=3, pan=13)]
    cpu_stream = Stream(device="cpu")
    expected = np.array([cpu_stream.fuse(*planes) for planes in clip])
    with enter_device(device):
        stream = Stream(device=device)
        if use_tensors:
            actual = [stream.fuse(*upload_planes(planes, device)).cpu().numpy() for planes in clip]
        else:
            actual = [stream.fuse(*planes) for planes in clip]
    assert np.abs(np.array(actual, int) - expected).mean() < 0.1  # rounding may change the motion of a block


@pytest.mark.parametrize("device", [pytest.param("cuda:0", marks=CUDA_MARKS)])
def test_cuda_autocast_does_not_change_the_result(device):
    tensors = upload_planes(CASES["detected-row-noise"][0], device)
    with torch.autocast("cuda", torch.bfloat16):
        actual = rgbwfuse.fuse(*tensors).cpu().numpy()
    assert np.array_equal(actual, rgbwfuse.fuse(*tensors).cpu().numpy())


@pytest.mark.parametrize("device", [pytest.param("cuda:0", marks=CUDA_MARKS)])
def test_a_full_frame_on_cuda_equals_the_tiles_of_the_cpu(device):
    planes = make_planes(shape=(1200, 1800))
    difference = np.abs(rgbwfuse.fuse(*planes, device=device).astype(int) - rgbwfuse.fuse(*planes, device="cpu"))
    assert difference.mean() < 0.02


def test_a_callable_receives_arrays(device):
    planes = make_planes()
    with enter_device(device):
        fused = rgbwfuse.fuse(*upload_planes(planes, device), lambda frame: np.flipud(frame.white))
        assert fused.device == device
        assert np.array_equal(fused.cpu().numpy(), planes[1][::-1])


def test_a_frame_holds_arrays(device):
    with enter_device(device):
        assert isinstance(rgbwfuse.RgbwFrame(*upload_planes(make_planes(), device)).bayer, np.ndarray)


@pytest.mark.parametrize("dtype", ["uint16", "int16", "int32", "uint32", "int64"])
def test_a_cpu_tensor_gives_a_cpu_tensor(device, dtype):
    planes = make_planes()
    with enter_device(device):
        fuser = NetworkFuser(Identity(), device=device)
        fused = rgbwfuse.fuse(*upload_planes([plane.astype(dtype) for plane in planes], "cpu"), fuser)
    assert fused.dtype == torch.uint16
    assert np.array_equal(fused.numpy(), planes[0])


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda plane: plane + 1000, "over the white level"),
        (lambda plane: plane.astype(np.int64) + 2**32, "over the white level"),
        (lambda plane: plane.astype(np.int16) - 500, "negative value"),
        (lambda plane: plane.astype(np.float32), "not float32"),
        (lambda plane: plane[None], r"shape \(1, 70, 92\)"),
        (lambda plane: plane[2:], "white frame is 92x70"),
    ],
)
def test_invalid_tensors_are_rejected(device, convert, message):
    bayer, white = make_planes()
    with enter_device(device), pytest.raises(RgbwError, match=message):
        rgbwfuse.fuse(*upload_planes([convert(bayer), white], device), device=device)


def test_planes_on_two_devices_are_rejected(device):
    bayer, white = make_planes()
    with enter_device(device), pytest.raises(RgbwError, match="the white frame is on cpu"):
        rgbwfuse.fuse(*upload_planes([bayer], device), white, device=device)


def test_identical_tensors_fail_the_cfa_check(device):
    with enter_device(device), pytest.raises(RgbwError, match="identical"):
        rgbwfuse.fuse(*upload_planes(make_planes(1) * 2, device), device=device)


@pytest.mark.parametrize("tta", [False, True])
def test_a_result_that_is_not_finite_is_rejected(device, tta):
    class Overflow(torch.nn.Module):
        def forward(self, bayer, white):
            return bayer / (bayer < 0.99)

    with enter_device(device), pytest.raises(RgbwError, match="Overflow: its result holds NaN or infinite"):
        rgbwfuse.fuse(*make_planes(), NetworkFuser(Overflow(), device=device, tta=tta))


def count_values(transfers):
    return sum(size for _, size in transfers)


@pytest.mark.parametrize("sensor", [replace(FUSION, stuck=DEFECTS), REMOSAIC], ids=["fusion", "remosaic"])
def test_a_full_frame_of_tensors_stays_on_the_device(sensor):
    planes = make_planes(1 + sensor.binned, (1200, 1800), row_std=8)
    with SimulatedDevice() as simulator:
        fuser, tensors = NetworkFuser(Identity(), device=DEVICE, tile=2000), upload_planes(planes, DEVICE)
        simulator.clear_transfers()
        rgbwfuse.fuse(*tensors, method=fuser, sensor=sensor)
    assert count_values(simulator.read_backs) < 0.25 * planes[0].size
    assert count_values(simulator.uploads) < 0.01 * planes[0].size


@pytest.mark.parametrize("tta", [False, True])
def test_arrays_are_transferred_once_as_integers(tta):
    planes = make_planes(shape=(400, 600))
    with SimulatedDevice() as simulator:
        fuser = NetworkFuser(Identity(), device=DEVICE, tile=256, tta=tta)
        rgbwfuse.fuse(*planes, fuser, noise=replace(NOISE, row=4))
    frame_transfer = torch.uint16, planes[0].size
    assert [transfer for transfer in simulator.uploads if transfer[1] > 1000] == [frame_transfer] * 2
    assert [transfer for transfer in simulator.read_backs if transfer[1] > 0.1 * planes[0].size] == [frame_transfer]


def test_a_stream_reads_back_a_fraction_of_each_frame():
    planes = make_planes(shape=(256, 384))
    with SimulatedDevice() as simulator:
        stream, tensors = Stream(noise=NOISE, device=DEVICE), upload_planes(planes, DEVICE)
        stream.fuse(*tensors)
        simulator.clear_transfers()
        stream.fuse(*tensors)
    assert count_values(simulator.read_backs) < 0.6 * planes[0].size
    assert len(simulator.read_backs) <= 20


@pytest.mark.parametrize(("memory_gib", "tile_count"), [(0, 2), (2, 2), (8, 1)])
def test_a_frame_is_one_tile_if_the_gpu_has_the_memory(monkeypatch, memory_gib, tile_count):
    monkeypatch.setattr(network_fuser, "get_accelerator_memory", lambda device: memory_gib * 2**30)
    fuser, calls = NetworkFuser(rgbwfuse.build_network("live"), device="cpu"), []
    fuser.network.register_forward_hook(lambda *arguments: calls.append(1))
    rgbwfuse.fuse(*make_planes(shape=(16, 1800)), fuser)
    assert len(calls) == tile_count
