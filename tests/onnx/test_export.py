"""Exports in each precision, and running them as methods. The networks are small and untrained, to export quickly."""

import json
import os
import runpy
import sys
from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper

import rgbwfuse
from rgbwfuse import NoiseModel, RgbwError
from rgbwfuse.networks.checkpoint import ModelInfo, save_model
from rgbwfuse.networks.registry import build_network
from rgbwfuse.onnx.backbone import get_initializers
from rgbwfuse.onnx.runtime import get_normalized_grain
from rgbwfuse.onnx.sensitivity import ActivationRange, ActivationStatistics
from rgbwfuse.runtime.device import resolve_device
from rgbwfuse.sensor.presets import FUSION
from rgbwfuse.sensor.sensor import RGBW_LAYOUT
from tests.support import LEVELS, ROOT, make_sensor, run_cli, run_cli_expecting_error

pytestmark = pytest.mark.slow

NOISE = NoiseModel(12, 600)
SMALL = {"widths": (8, 8, 8), "encoders": (2, 0, 1), "decoders": (0, 0)}
FOUR_LEVELS = {"widths": (8, 8, 8, 8), "encoders": (0, 2, 0, 0), "decoders": (1, 0, 0)}
NETWORKS = {
    "lite": ("lite", FOUR_LEVELS | {"gated": False}, {}),
    "gated": ("lite", FOUR_LEVELS, {}),
    "live": ("live", SMALL, {}),
    "first": ("lite-v1", {"widths": (8, 8, 8, 8)}, {}),
    "remosaic": ("lite", SMALL | {"remosaic": True}, {"cell": str(RGBW_LAYOUT.cell)}),
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @cache
    def make(name):
        (method, config, info), path = NETWORKS[name], tmp_path_factory.mktemp(name) / "model.safetensors"
        torch.manual_seed(0)
        network = build_network(method, settings=config)
        for parameter in network.parameters():  # untrained, the last layer is zero, which would hide most errors
            parameter.data += 0.05 * torch.randn_like(parameter)
        save_model(path, network, ModelInfo(method=method, config=config, **info))
        return path

    return make


@pytest.fixture(scope="module")
def exported(tmp_path_factory, checkpoint):
    @cache
    def make(name, *options):
        path = tmp_path_factory.mktemp(name) / "model.onnx"
        run_cli("export", checkpoint(name), "--out", path, *options)
        return path

    return make


@pytest.fixture(scope="module")
def int8_export(exported, photos):
    return exported("lite", "--precision", "int8", "--data", photos, "--size", "128x80")


@pytest.fixture(scope="module")
def core(exported):
    return exported("lite", "--core", "--size", "128x80")


@pytest.fixture(scope="module")
def frame(dataset):
    dataset_index = rgbwfuse.read_dataset(dataset)
    return dataset_index.frame(dataset_index.scenes[1], 42).with_noise(NOISE)


def compute_abs_difference(first, second):
    return np.abs(first.astype(int) - second)


def simulate_pan(frame, height, width):
    """Four noisy frames of a textured scene that moves by two Bayer cells at each."""
    rng = np.random.default_rng(0)
    scene = np.kron(rng.uniform(100, 600, (24, 24)), np.ones((8, 8))).astype(np.uint16)
    windows = (scene[:height, left : left + width] for left in range(0, 16, 4))
    return [[NOISE.sample(window, rng, LEVELS) for _ in frame.planes] for window in windows]


def fuse_clip(method, clip, **options):
    stream = rgbwfuse.Stream(method, noise=NOISE, **options)
    return np.array([stream.fuse(*planes) for planes in clip])


def write_edited_model(source, target, apply_edit):
    model = onnx.load(source)
    apply_edit(model)
    target.write_bytes(model.SerializeToString())
    return target


def make_metadata_edit(**changes):
    def apply_edit(model):
        model.metadata_props[0].value = json.dumps(json.loads(model.metadata_props[0].value) | changes)

    return apply_edit


@pytest.mark.parametrize(("height", "width", "pattern"), [(70, 90, "GBRG"), (18, 34, "RGGB")])
@pytest.mark.slow
def test_exported_live_streams_as_its_checkpoint_does(exported, checkpoint, frame, height, width, pattern):
    clip, sensor = simulate_pan(frame, height, width), make_sensor(pattern)
    expected, actual = (fuse_clip(method, clip, sensor=sensor) for method in (checkpoint("live"), exported("live")))
    assert compute_abs_difference(expected, actual).max() <= 1
    still = rgbwfuse.fuse(*clip[-1], exported("live"), noise=NOISE, sensor=sensor)
    assert compute_abs_difference(still, actual[-1]).mean() > 1  # so the history had an effect


def test_an_export_is_tiled_and_flipped_as_its_checkpoint_is(exported, checkpoint, frame, tmp_path):
    tiled = write_edited_model(exported("live"), tmp_path / "tiled.onnx", make_metadata_edit(tile=48))
    expected, actual = (rgbwfuse.load_fuser(method, tta=True)(frame) for method in (checkpoint("live"), tiled))
    assert compute_abs_difference(expected, actual).max() <= 1


@pytest.mark.slow
def test_live_in_int8_keeps_its_state(exported, checkpoint, frame):
    path, clip = exported("live", "--precision", "int8"), simulate_pan(frame, 70, 90)
    assert 0 < compute_abs_difference(fuse_clip(checkpoint("live"), clip), fuse_clip(path, clip)).mean() < 1


def test_live_of_one_size_takes_only_frames_that_fit(exported, frame, tmp_path):
    def set_fixed_size(model):
        for dimension, length in zip(model.graph.input[0].type.tensor_type.shape.dim[2:], (70, 90), strict=True):
            dimension.dim_value = length

    path, clip = (
        write_edited_model(exported("live"), tmp_path / "fixed.onnx", set_fixed_size),
        simulate_pan(frame, 70, 90),
    )
    assert compute_abs_difference(fuse_clip(exported("live"), clip), fuse_clip(path, clip)).max() <= 1
    with pytest.raises(RgbwError, match=r"keeps a state for 90x70 pixels.*without `size`"):
        rgbwfuse.fuse(frame, method=path)


@pytest.mark.slow
def test_int8_is_close_to_its_checkpoint(int8_export, checkpoint, frame):
    expected, actual = (rgbwfuse.fuse(frame, method=method) for method in (checkpoint("lite"), int8_export))
    assert (
        0 < compute_abs_difference(expected, actual).mean() < compute_abs_difference(expected, frame.bayer).mean() / 30
    )


def count_optimized_operators(path, directory):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(directory / "as-run.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(path, options)
    return Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)


@pytest.mark.slow
def test_gates_export_in_float16_and_in_integer_kernels(exported, checkpoint, photos, frame, tmp_path):
    float16_path = exported("gated", "--precision", "float16", "--size", "128x80")
    int8_path = exported("gated", "--precision", "int8", "--data", photos, "--size", "128x80")
    expected, float16_result, int8_result = (
        rgbwfuse.fuse(frame, method=method) for method in (checkpoint("gated"), float16_path, int8_path)
    )
    assert (
        compute_abs_difference(expected, float16_result).max() <= 1
        and 0 < compute_abs_difference(expected, int8_result).mean() < 1
    )
    operators = count_optimized_operators(int8_path, tmp_path)
    assert (operators["QLinearConv"], operators["QLinearMul"], operators["Conv"]) == (14, 1, 0)


def test_int8_runs_in_integer_kernels_that_cannot_overflow(int8_export, tmp_path):
    operators = count_optimized_operators(int8_export, tmp_path)
    tensors = onnx.load(int8_export).graph.initializer
    weights = [numpy_helper.to_array(item) for item in tensors if len(item.dims) == 4 and item.dims[0] > 1]
    assert operators["QLinearConv"] == len(weights) == 13 and not operators["Conv"] + operators["ConvTranspose"]
    assert all(item.dtype == np.int8 and (np.abs(item).max((1, 2, 3)) == 64).all() for item in weights)
    onnx.checker.check_model(int8_export, full_check=True)


def test_symmetric_int8_has_only_zero_points_of_0_and_is_close_to_its_checkpoint(exported, checkpoint, photos, frame):
    path = exported("gated", "--precision", "int8-symmetric", "--data", photos, "--size", "128x80")
    model = onnx.load(path)
    constants = get_initializers(model)
    zero_points = [constants[node.input[2]] for node in model.graph.node if node.op_type.endswith("uantizeLinear")]
    assert {(point.dtype.name, point.any()) for point in zero_points} == {("int8", False)}  # nor any int32 bias
    expected, actual = (rgbwfuse.fuse(frame, method=method) for method in (checkpoint("gated"), path))
    assert 0 < compute_abs_difference(expected, actual).mean() < 1


def test_an_export_that_is_too_far_from_torch_is_not_written(checkpoint, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(ActivationStatistics, "select_range", lambda *_: ActivationRange(-0.01, 0.01, 0))
    with pytest.raises(RgbwError, match="in int8, ONNX Runtime differs from torch"):
        rgbwfuse.export(checkpoint("lite"), tmp_path / "m.onnx", precision="int8", data=photos, size=(128, 80))
    assert not list(tmp_path.iterdir())


def test_the_first_design_exports_in_float16(exported, checkpoint, frame):
    path = exported("first", "--precision", "float16", "--size", "128x80")
    filters = {item.data_type for item in onnx.load(path).graph.initializer if len(item.dims) == 4 and item.dims[0] > 1}
    assert filters == {onnx.TensorProto.FLOAT16}
    assert (
        compute_abs_difference(*(rgbwfuse.fuse(frame, method=method) for method in (checkpoint("first"), path))).max()
        <= 1
    )


def test_a_remosaic_export_of_one_size_covers_a_larger_frame(exported, checkpoint, mosaics, frame):
    dataset_index, path = rgbwfuse.read_dataset(mosaics), exported("remosaic", "--size", "176x144")
    mosaic = dataset_index.frame(dataset_index.scenes[0], 42)
    expected, actual = (rgbwfuse.fuse(mosaic, method=method) for method in (checkpoint("remosaic"), path))
    # The last windows are mirrored beyond the frame, where the checkpoint sees zeros.
    assert (
        compute_abs_difference(expected, actual)[:-32, :-32].max() <= 2
        and compute_abs_difference(expected, actual).mean() < 1
    )
    with pytest.raises(RgbwError, match=r"model\.onnx: was trained for rgbw-remosaic"):
        rgbwfuse.fuse(frame, method=path)


def test_example_processing_around_the_backbone_matches_the_network(core, checkpoint, frame):
    session = onnxruntime.InferenceSession(core)
    fuse_frame = runpy.run_path(str(ROOT / "docs/examples/lite_processing.py"))["fuse_frame"]

    def run_core(**inputs):
        return session.run(None, {name: np.float32(item)[None] for name, item in inputs.items()})[0][0]

    noise, grain = (12 / LEVELS.span, 600 / LEVELS.span**2), get_normalized_grain(FUSION)
    planes = [LEVELS.to_unit(item) * np.linspace(0, 4, 128, dtype=np.float32) - 0.01 for item in frame.planes]
    with torch.no_grad():
        network = rgbwfuse.load_fuser(checkpoint("lite")).network
        expected = network(*(torch.tensor(item)[None, None] for item in planes), *torch.tensor([[noise], [grain]]))
    assert np.abs(fuse_frame(run_core, *planes, noise, grain) - expected[0, 0].numpy()).max() < 1e-5
    assert {node.op_type for node in onnx.load(core).graph.node} == {"Conv", "ConvTranspose", "Relu", "Add"}


def test_commands_take_an_export(int8_export, checkpoint, dataset, tmp_path):
    run_cli("fuse", dataset, "--method", int8_export, "--out", tmp_path / "s.zip")
    assert "valid" in run_cli("check", tmp_path / "s.zip", "--inputs", dataset)
    expected, actual = (
        json.loads(run_cli("methods", item, "--frame", "64x64", "--json"))[0]
        for item in (checkpoint("lite"), int8_export)
    )
    assert all(expected[key] == actual[key] > 0 for key in ("parameters", "multiply-adds per pixel"))


@pytest.fixture
def cuda_machine(monkeypatch):
    """The default device is a GPU, on which no tensor can be created."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    create_zeros = torch.zeros

    def create_probe_on_cpu(*shape, **options):
        return create_zeros(1) if shape == (1,) else create_zeros(*shape, **options)

    monkeypatch.setattr(torch, "zeros", create_probe_on_cpu)
    assert resolve_device().type == "cuda"


@pytest.mark.parametrize("options", [(), ("--video",)], ids=["stills", "video"])
def test_on_a_cuda_machine_an_export_reports_the_cpu(options, int8_export, dataset, cuda_machine, tmp_path):
    run_cli("fuse", dataset, *options, "--gains", 42, "--method", int8_export, "--out", tmp_path / "out")
    assert "CPU[1] / GPU[0] : 1\n" in (tmp_path / "out/readme.txt").read_text()


def test_an_export_rejects_a_cuda_device(int8_export, cuda_machine):
    with pytest.raises(RgbwError, match="runs on the CPU only"):
        rgbwfuse.load_fuser(int8_export, device="cuda:1")


def test_an_export_without_metadata_runs_by_its_inputs_names(int8_export, frame, tmp_path):
    without_metadata = write_edited_model(
        int8_export, tmp_path / "old.onnx", lambda model: model.ClearField("metadata_props")
    )
    assert np.array_equal(*(rgbwfuse.fuse(frame, method=method) for method in (int8_export, without_metadata)))


def test_another_sensors_grain_logs_one_warning(int8_export, frame, monkeypatch):
    fuser, warnings = rgbwfuse.load_fuser(int8_export), []
    monkeypatch.setattr("rgbwfuse.inference.onnx_fuser.log.warning", lambda *message: warnings.append(message))
    rgbwfuse.fuse(frame, method=fuser)
    assert not warnings
    rgbwfuse.fuse(frame, method=fuser, sensor=replace(FUSION, grain=NoiseModel(1, 4)))
    assert len(warnings) == 1


def set_external_data(tensor):
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="weights.bin")
    return tensor


def add_external_constant(model):
    tensor = set_external_data(numpy_helper.from_array(np.zeros(1, np.float32)))
    model.graph.node.append(helper.make_node("Constant", [], ["extra"], value=tensor))


CORRUPTIONS = {
    "keeps tensors in other files": lambda model: set_external_data(model.graph.initializer[0]),
    "in other files, which are never read": add_external_constant,
    "only standard ONNX operators": lambda model: setattr(model.graph.node[0], "domain", "com.microsoft"),
    "was not written by `rgbwfuse export`": lambda model: setattr(model.graph.output[0], "name", "logits"),
    "is damaged": lambda model: model.graph.node.pop(),
    "is not valid JSON": lambda model: setattr(model.metadata_props[0], "value", "{"),
    "a newer release wrote it": make_metadata_edit(format=2),
    "multiple: Input should be": make_metadata_edit(multiple=0),
}


@pytest.mark.parametrize("cause", CORRUPTIONS)
def test_an_invalid_export_is_rejected(cause, int8_export, tmp_path):
    with pytest.raises(RgbwError, match=f"bad.onnx: .*{cause}"):
        rgbwfuse.load_fuser(write_edited_model(int8_export, tmp_path / "bad.onnx", CORRUPTIONS[cause]))


def test_what_cannot_be_run_or_exported_says_why(int8_export, core, checkpoint, dataset, tmp_path):
    fuse, out = ("fuse", dataset, "--out", tmp_path / "out", "--method"), ("--out", tmp_path / "m.onnx")
    (tmp_path / "cut.onnx").write_bytes(int8_export.read_bytes()[:5000])
    (tmp_path / "empty.onnx").touch()
    assert "cut.onnx: is damaged, or is no ONNX file" in run_cli_expecting_error(*fuse, tmp_path / "cut.onnx")
    assert "empty.onnx: was not written by" in run_cli_expecting_error(*fuse, tmp_path / "empty.onnx")
    assert "without --core" in run_cli_expecting_error(*fuse, core)
    assert "give it as --method" in run_cli_expecting_error(*fuse, "lite", "--weights", int8_export)
    assert "is an export already" in run_cli_expecting_error("export", int8_export, *out)
    assert "needs --precision int8" in run_cli_expecting_error("export", checkpoint("lite"), *out, "--data", dataset)
    save_model(tmp_path / "naf.safetensors", build_network("nafnet"), ModelInfo(method="nafnet"))
    assert "only lite and live have a core" in run_cli_expecting_error(
        "export", tmp_path / "naf.safetensors", *out, "--core"
    )


def test_the_runtime_is_asked_for_with_its_telemetry_off(int8_export, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(RgbwError, match=r"model.onnx: needs `pip install rgbwfuse\[export\]`"):
        rgbwfuse.load_fuser(int8_export)
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
