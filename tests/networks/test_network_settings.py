"""`--set network.KEY=VALUE` outside training."""

import pytest
import torch

import rgbwfuse
from rgbwfuse import RgbwError
from rgbwfuse.networks.checkpoint import ModelInfo, save_model
from tests.networks.user_networks import PackedUNet, get_import_path
from tests.support import run_cli, run_cli_expecting_error

UNET = get_import_path(PackedUNet)


def test_fuse_builds_the_network_with_the_settings(dataset, tmp_path):
    torch.save((network := PackedUNet(width=6)).state_dict(), tmp_path / "w.pth")
    arguments = "fuse", dataset, "--method", UNET, "--weights", tmp_path / "w.pth", "--out", tmp_path / "out"
    assert "arguments with --set, as network.KEY=VALUE" in run_cli_expecting_error(*arguments)
    run_cli(*arguments, "--set", "network.width=6")
    assert f"Parameters : {sum(map(torch.numel, network.parameters()))}\n" in (tmp_path / "out/readme.txt").read_text()


def test_settings_override_the_stored_configuration(tmp_path):
    network = rgbwfuse.build_network("nafnet")
    save_model(path := tmp_path / "m.safetensors", network, ModelInfo(method="nafnet", config={"compand": True}))
    assert not rgbwfuse.load_fuser(path, settings={"network.compand": False}).network.config.compand


@pytest.mark.parametrize("method", ["nafnet", "lite-v1"])
def test_a_built_in_network_is_measured_with_the_settings(method):
    config = {"width": 8} if method == "nafnet" else {"widths": [8, 8, 8, 8]}
    expected = sum(map(torch.numel, rgbwfuse.build_network(method, settings=config).parameters()))
    assert rgbwfuse.measure_method(method, settings={"network": config}, frame=(64, 64))["parameters"] == expected


@pytest.mark.parametrize("method", [None, "lite", "classical", "a.onnx", PackedUNet(), lambda frame: frame.bayer])
def test_a_method_that_is_not_built_rejects_settings(method):
    with pytest.raises(RgbwError, match="`settings` apply only to"):
        rgbwfuse.load_fuser(method, settings={"network.width": 8})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([UNET, "--set", "width=8"], "--set: width is not of the form network.KEY"),
        ([UNET, "--set", "network=8"], "--set: network is not of the form network.KEY"),
        ([UNET, "--set", "network.width"], "--set: network.width: write it as key=value"),
        ([UNET, "--set", "network.depth=2"], "unexpected keyword argument 'depth'"),
        ([UNET, "--set", "network.width=-1"], "cannot be built (user_networks.py, line"),
        (["nafnet", "--set", "network.depth=2"], "depth: is not a known setting"),
        (["--set", "network.width=8"], "--set is for measuring one method"),
    ],
)
def test_an_invalid_setting_is_named(arguments, message):
    assert message in run_cli_expecting_error("methods", *arguments)
