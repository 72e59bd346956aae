"""The training step: it stays on its device, skips non-finite updates, and can be compiled and captured."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rgbwfuse import RgbwError, read_sensor
from rgbwfuse.networks.task_adapter import TaskAdapter
from rgbwfuse.runtime.precision import configure_cuda_training
from rgbwfuse.training.batches import get_default_worker_count
from rgbwfuse.training.losses import CompositeLoss
from rgbwfuse.training.monitor import Monitor
from rgbwfuse.training.optimizers import Muon
from rgbwfuse.training.patch_reuse import sample_reused_patches
from rgbwfuse.training.recipe import Loss
from rgbwfuse.training.step import select_scored_frames
from tests.training.step_support import (
    ALL_LOSS_TERMS,
    CPU,
    OperatorRecorder,
    build_state,
    flatten_weights,
    make_batch,
)

META = torch.device("meta")
TASKS = [("lite", "fusion", 1), ("lite", "rgbw-remosaic", 1), ("live", "fusion", 5)]


class UploadDetector(TorchFunctionMode):
    """Fails on calls that build a tensor from host data. On the meta device the dispatcher does not see those."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function not in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
        return function(*args, **kwargs or {})


def get_host_operators(run):
    """Return the operators in `run()` that touch a CPU tensor. Reading a meta tensor back raises by itself."""
    with UploadDetector(), OperatorRecorder() as recorder:
        run()
    assert recorder.calls
    return {name for name, device_types in recorder.calls if "cpu" in device_types}


@pytest.mark.filterwarnings("ignore:.*non-meta parameter")
@pytest.mark.parametrize(
    ("method", "sensor", "frame_count", "settings"),
    [
        ("lite", "fusion", 1, {"loss.demosaic": "malvar"}),
        ("lite", "fusion", 1, {"loss.demosaic": "menon", "optimizer.name": "adamw"}),
        ("lite", "quad-remosaic", 1, {"loss.demosaic": "net"}),
        ("live", "fusion", 3, {"loss.demosaic": "bilinear", "cuda_graph": True}),
    ],
    ids=str,
)
def test_a_step_neither_uploads_nor_reads_back(method, sensor, frame_count, settings):
    state = build_state(method, ALL_LOSS_TERMS | {"optimizer.clip": 1} | settings, META, sensor)
    micro_batches = [make_batch(META, frame_count)]
    assert get_host_operators(lambda: state.step(micro_batches, 1e-3, 0)) == set()


def test_patch_reuse_does_not_read_back():
    with OperatorRecorder() as recorder:
        list(sample_reused_patches(torch.rand(6, 5).split(2), 8, CPU, 0))
    assert not [name for name, _ in recorder.calls if "scalar_dense" in name or "nonzero" in name]


def test_a_step_of_lite_makes_at_most_1400_operator_calls():
    settings = {"loss.raw": {"psnr": 0.1}, "loss.isp": {"psnr": 1, "ssim": 20}, "optimizer.weight_decay": 0.04}
    state, micro_batches = build_state("lite", settings, network_settings={}), [make_batch()]
    with OperatorRecorder() as recorder:
        state.step(micro_batches, 1e-3, 0)
    assert len(recorder.calls) <= 1400


def test_a_non_finite_gradient_changes_neither_weights_nor_optimizer_state():
    state, bad_batch = build_state(settings={"optimizer.weight_decay": 0.1}), make_batch()
    bad_batch["bayer"][0, 0, 5, 5] = float("nan")
    state.step([make_batch()], 1e-3, 0)
    expected = {name: tensor.clone() for name, tensor in state.get_state().items() if "average/" not in name}
    state.step([bad_batch], 1e-3, 1)
    torch.testing.assert_close({name: state.get_state()[name] for name in expected}, expected, rtol=0, atol=0)
    assert state.read_statistics()[1:] == (1, 1)
    state.step([make_batch()], 1e-3, 2)
    assert state.read_statistics()[1:] == (1, 0)


def test_an_accelerator_tolerates_single_non_finite_steps_but_not_a_streak():
    state, bad_batch = build_state(), make_batch() | {"noise": torch.full((2, 2), float("nan"))}
    with mock.patch.object(state, "device", META):
        monitor = Monitor(state, batch_size=2, first_step=0, first_seconds=0)
    for step, batch in enumerate([make_batch(), bad_batch]):
        state.step([batch], 1e-3, step)
    monitor.check_divergence(2, is_last=False)
    row = monitor.collect_row(2, 0.5, process_count=1)
    assert (row["skipped_steps"], row["patches_per_second"]) == (1, 8)
    for step in range(2, 26):
        state.step([bad_batch], 1e-3, step)
    with pytest.raises(RgbwError, match="not finite at step 2;"):
        monitor.check_divergence(26, is_last=False)


def test_batched_muon_equals_muon_on_each_parameter():
    generator = torch.Generator().manual_seed(0)
    shapes = [(16, 16, 3, 3), (32, 12), (16, 16, 3, 3), (16, 20, 1, 1), (12, 32)]
    gradients = [torch.randn(shape, generator=generator) for shape in shapes]
    batched, separate = ([torch.nn.Parameter(torch.ones(shape)) for shape in shapes] for _ in range(2))
    for parameter, gradient in zip(batched + separate, gradients * 2, strict=True):
        parameter.grad = gradient
    for parameters in (batched, *([parameter] for parameter in separate)):
        Muon(parameters, momentum=0.9, weight_decay=0.1).step(torch.tensor(0.1), torch.tensor(True))
    torch.testing.assert_close(batched, separate)


def test_the_state_of_another_optimizer_is_rejected():
    with pytest.raises(RgbwError, match="does not match the recipe's optimizer"):
        build_state(settings={"optimizer.name": "adamw"}).restore_state(build_state().get_state())


def run_steps(state, frame_count):
    """Return the weights and their average after two steps, with different batches and learning rates."""
    for step in range(2):
        state.step([make_batch(CPU, frame_count, seed=step + 1)], 1e-3 * (step + 1), step)
    return flatten_weights(state.network), flatten_weights(state.ema_network), state.read_statistics()


@pytest.mark.parametrize(("method", "sensor", "frame_count"), TASKS[1:])
@pytest.mark.slow
def test_a_compiled_step_has_no_graph_break_and_equals_the_eager_one(method, sensor, frame_count, monkeypatch):
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=record_graph, fullgraph=True))
    settings = ALL_LOSS_TERMS | {"cuda_graph": True, "loss.demosaic": "net" if method == "lite" else "menon"}
    state = build_state(method, settings | {"compile": True}, sensor=sensor)
    state.prepare([make_batch(CPU, frame_count)])
    actual = run_steps(state, frame_count)
    assert len(graphs) == (5 if method == "live" else 2)
    expected = run_steps(build_state(method, settings, sensor=sensor), frame_count)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


class SimulatedGraph(TorchDispatchMode):
    """Like a CUDA graph, replays the captured operators on the same tensors with the same Python arguments."""

    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self._calls.append((operator, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, result in self._calls:
            for target, value in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(target, torch.Tensor):
                    target.copy_(value)


@pytest.mark.parametrize(("method", "sensor", "frame_count"), TASKS)
def test_a_captured_step_equals_the_eager_one(method, sensor, frame_count):
    settings = {"cuda_graph": True, "optimizer.clip": 1, "optimizer.weight_decay": 0.1}
    state = build_state(method, settings, sensor=sensor)
    cuda_mocks = dict.fromkeys(("Stream", "current_stream", "synchronize"), mock.DEFAULT) | {
        "CUDAGraph": SimulatedGraph,
        "graph": lambda graph, **options: graph,
        "stream": contextlib.nullcontext,
    }
    with mock.patch.multiple(torch.cuda, **cuda_mocks), mock.patch.object(state, "device", torch.device("cuda")):
        state.prepare([make_batch(CPU, frame_count)])
    state.network.forward = None  # only a replay can run now
    expected = run_steps(build_state(method, settings, sensor=sensor), frame_count)
    torch.testing.assert_close(run_steps(state, frame_count), expected, rtol=1e-4, atol=1e-5)


def test_a_clip_of_mosaics_gives_the_results_of_its_frames_in_a_stream():
    model, batch = (
        TaskAdapter(build_state("live").network, read_sensor("rgbw-remosaic").network_grid),
        make_batch(CPU, 2),
    )
    first_frame, second_frame = batch["mosaic"].split(1, 1)
    _, state = model.step([first_frame], batch["noise"], batch["grain"], None)
    expected, _ = model.step([second_frame], batch["noise"], batch["grain"], state)
    torch.testing.assert_close(model([batch["mosaic"]], batch["noise"], batch["grain"], [1]), expected)


def test_bfloat16_applies_to_the_backbone_alone():
    state, dtypes = build_state("live", {"precision": "bfloat16"}), {}
    for name, module in state.network.named_children():
        module.register_forward_hook(
            lambda _, inputs, output, name=name: dtypes.update({name: (inputs[0].dtype, output.dtype)})
        )
    state.step([make_batch(CPU, 2)], 1e-3, 0)
    assert dtypes == {"core": (torch.float32, torch.bfloat16), "gate": (torch.float32, torch.float32)}


@pytest.mark.parametrize(("use_tf32", "expected"), [(True, "tf32"), (False, "ieee")])
def test_cuda_flags_are_set_for_a_run_and_restored(use_tf32, expected):
    def get_flags():
        backends = torch.backends
        return backends.cudnn.benchmark, backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision

    original_flags = get_flags()
    with configure_cuda_training(use_tf32):
        assert get_flags() == (True, expected, expected)
    assert get_flags() == original_flags


def test_lpips_loads_from_a_float16_file_of_its_first_layers(seeded_alexnet, tmp_path):
    tensors = load_file(seeded_alexnet)
    partial_file = tmp_path / "first-layers.safetensors"
    save_file({name: tensor.half() for name, tensor in tensors.items() if int(name.split(".")[1]) <= 3}, partial_file)

    def compute_loss(path, layer_count):
        settings = Loss.parse({"isp": {"lpips": 1}, "lpips_weights": str(path), "lpips_layers": layer_count})
        return CompositeLoss(settings, CPU)(make_batch()["bayer"], make_batch()).item()

    assert compute_loss(partial_file, 2) == pytest.approx(compute_loss(seeded_alexnet, 2), rel=1e-2)
    with pytest.raises(RgbwError, match=r"first-layers.safetensors: lacks features\.6"):
        compute_loss(partial_file, 3)


def test_the_toe_of_the_loss_is_configurable():
    batch = make_batch() | {"truth": torch.zeros(2, 1, 32, 32)}
    loss = CompositeLoss(Loss.parse({"isp": {"l1": 1}, "toe": 0.01}), CPU)(batch["truth"] + 0.1, batch)
    assert loss.item() == pytest.approx(0.11 ** (1 / 2.2) - 0.01 ** (1 / 2.2), rel=1e-4)


@pytest.mark.parametrize(
    ("frame_count", "inner_count", "expected"), [(1, 2, [0]), (3, 2, [0, 1, 2]), (9, 0, [0, 8]), (12, 2, [0, 2, 6, 11])]
)
def test_static_scored_frames(frame_count, inner_count, expected):
    assert select_scored_frames(frame_count, inner_count, is_static=True) == expected


@pytest.mark.parametrize(("device", "process_count", "expected"), [("cpu", 1, 0), ("cuda", 1, 15), ("cuda", 4, 3)])
def test_the_worker_count_follows_the_core_count(device, process_count, expected, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(16), raising=False)
    monkeypatch.setattr("os.cpu_count", lambda: 16)
    assert get_default_worker_count(torch.device(device), process_count) == expected
