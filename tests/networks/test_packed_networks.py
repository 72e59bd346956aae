"""A user's network whose `forward` takes one tensor of packed planes."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import rgbwfuse
from rgbwfuse import BayerPattern, RgbwError, RgbwFrame
from rgbwfuse.formats.tensors import read_tensors
from rgbwfuse.networks.network import NetworkSpec
from rgbwfuse.networks.task_adapter import TaskAdapter
from rgbwfuse.sensor.sensor import FUSION_LAYOUT
from tests.networks.user_networks import PackedUNet, UndeclaredNet, get_import_path
from tests.support import (
    FAST_TRAINING_SETTINGS,
    LEVELS,
    make_sensor,
    make_synthetic_pair,
    run_cli,
    run_cli_expecting_error,
)

UNET, UNDECLARED = get_import_path(PackedUNet), get_import_path(UndeclaredNet)
FRAME = RgbwFrame(*make_synthetic_pair(34, 50))


def make_module(forward, **attributes):
    return type("Net", (nn.Module,), {"forward": forward, **attributes})()


@pytest.mark.parametrize(
    ("attributes", "white_planes"),
    [({}, [500, 510, 520, 550]), ({"in_channels": 5}, [520]), ({"in_channels": 4}, [])],
)
def test_the_planes_are_bayer_then_white(attributes, white_planes):
    inputs = []

    def forward(self, x):
        inputs.append(x)
        return x[:, :4]

    frame = RgbwFrame(np.tile([[200, 300], [400, 210]], (16, 16)), np.tile([[500, 510], [520, 550]], (16, 16)))
    rgbwfuse.NetworkFuser(make_module(forward, **attributes))(frame)
    assert LEVELS.to_codes(inputs[0][0, :, 3, 5].numpy()).tolist() == [200, 300, 400, 210, *white_planes]
    assert inputs[0].shape[2:] == (16, 16)
    assert inputs[0].is_contiguous()


@pytest.mark.parametrize("pattern", list(BayerPattern))
def test_the_output_planes_return_to_their_sites(pattern):
    fuser = rgbwfuse.NetworkFuser(make_module(lambda self, x: x[:, 4:]), tta=True, tile=32)
    assert (fuser(RgbwFrame(*FRAME.planes, make_sensor(pattern))) == FRAME.white).all()


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda self, x: x, 8),
        (lambda self, x, noise: x, 8),
        (lambda self, x, return_features=False, **options: x, 8),
        (lambda self, first, second: first, None),
        (lambda self, bayer, white=None: bayer, None),
        (lambda self, bayer, white, noise=None: bayer, None),
        (lambda self, *frames: frames[0], None),
    ],
)
def test_the_signature_selects_the_input(forward, expected):
    assert NetworkSpec.from_module(make_module(forward)).packed_plane_count == expected


def test_an_unrelated_in_channels_attribute_declares_nothing():
    assert NetworkSpec.from_module(make_module(lambda self, x: x, in_channels=512)).packed_plane_count == 8


@pytest.mark.parametrize("wrapper", [nn.DataParallel, AveragedModel])
def test_a_wrapped_module_gives_the_same_result(wrapper):
    network = rgbwfuse.build_network(UNET, settings={"in_channels": 5})
    assert (rgbwfuse.fuse(FRAME, method=wrapper(network)) == rgbwfuse.fuse(FRAME, method=network)).all()


def test_the_noise_is_passed_by_name():
    arguments = []

    def forward(self, x, mask=None, noise=None):
        arguments.append((mask, noise.shape))
        return x[:, :4]

    rgbwfuse.fuse(FRAME, method=make_module(forward))
    assert arguments == [(None, (1, 2))]


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: x, r"must return one tensor of shape \(1, 4, 32, 32\).*not shape \(1, 8, 32, 32\)"),
        (lambda self, x: [x[:, :4]], "must return one tensor .* not a list"),
        (lambda self, x: x.unflatten(2, (-1, 5)), r"test_packed_networks.py, line \d+: .*multiple, which is 32"),
        (lambda self, first, second, third: first, "missing 1 required .*It gets Bayer and white"),
    ],
)
def test_a_mismatch_is_one_message(forward, message):
    with pytest.raises(RgbwError, match=f"Net .*{message}"):
        rgbwfuse.fuse(FRAME, method=make_module(forward))


@pytest.mark.parametrize("command", ["train", "fuse", "methods", "export"])
def test_every_command_reports_an_undeclared_plane_count(command, dataset, tmp_path):
    torch.save(UndeclaredNet().state_dict(), weights := tmp_path / "w.pth")
    arguments = {
        "train": [UNDECLARED, "--data", dataset, "--out", tmp_path / "run", "--set", "validation.patches=0"],
        "fuse": [dataset, "--method", UNDECLARED, "--weights", weights, "--out", tmp_path / "out"],
        "methods": [UNDECLARED, "--frame", "64x64"],
        "export": [UNDECLARED, "--weights", weights, "--out", tmp_path / "a.onnx"],
    }
    message = run_cli_expecting_error(command, *arguments[command]).splitlines()[-1]
    assert message.startswith("Error: UndeclaredNet failed on an input of shape")
    assert "in_channels" in message
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("data_fixture", "in_channels"), [("dataset", 5), ("mosaics", 8)])
def test_it_trains_resumes_and_fuses(data_fixture, in_channels, request, tmp_path):
    data = request.getfixturevalue(data_fixture)
    settings = FAST_TRAINING_SETTINGS | {"network.in_channels": in_channels}
    settings |= {"optimizer.schedule": "constant", "optimizer.warmup": 0}
    expected = read_tensors(rgbwfuse.train(UNET, tmp_path / "whole", data, settings=settings).model)[0]
    rgbwfuse.train(UNET, tmp_path / "resumed", data, settings=settings | {"steps": 2})
    actual = read_tensors(rgbwfuse.resume(tmp_path / "resumed", settings={"steps": 4}).model)[0]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert actual.keys() == PackedUNet().state_dict().keys()
    run_cli("fuse", data, "--method", UNET, "--weights", tmp_path / "resumed", "--out", tmp_path / "out")
    assert "valid" in run_cli("check", tmp_path / "out", "--inputs", data)


def test_macs_are_per_bayer_pixel():
    output = run_cli("methods", UNET, "--set", "network.width=16", "--frame", "64x64", "--json")
    assert json.loads(output)[0]["multiply-adds per pixel"] == (8 * 16 * 9 + 16 * 16 * 9 / 4 + 32 * 4) / 4


@pytest.mark.slow
def test_an_export_gives_the_result_of_torch(tmp_path):
    torch.save(PackedUNet(5, 6).state_dict(), weights := tmp_path / "w.pth")
    options = "--set", "network.in_channels=5", "--set", "network.width=6", "--size", "64x64"
    run_cli("export", UNET, "--weights", weights, *options, "--out", tmp_path / "a.onnx")
    fuser = rgbwfuse.load_fuser(UNET, weights, settings={"network": {"in_channels": 5, "width": 6}})
    difference = rgbwfuse.fuse(FRAME, method=tmp_path / "a.onnx").astype(int) - fuser(FRAME)
    assert np.abs(difference).max() <= 1


def test_the_check_runs_a_copy_of_the_network():
    network = PackedUNet()
    TaskAdapter(network, FUSION_LAYOUT).check_network(32, torch.device("cpu"))
    assert network.training
    with pytest.raises(RgbwError, match="UndeclaredNet failed"):
        TaskAdapter(UndeclaredNet(), FUSION_LAYOUT).check_network(32, torch.device("cpu"))
