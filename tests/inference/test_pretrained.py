"""The shipped weights are selected by method and task from the files that are present."""

import json

import numpy as np
import pytest

import rgbwfuse
from rgbwfuse import Cell, RgbwError, RgbwFrame, Sensor
from rgbwfuse.networks.checkpoint import ModelInfo, save_model
from rgbwfuse.networks.pretrained import find_pretrained_weights
from tests.networks.support import build_perturbed_network
from tests.support import make_synthetic_pair, run_cli

BAYER, WHITE = make_synthetic_pair(32, 48)
QUAD = rgbwfuse.read_sensor("quad-remosaic")
NOISE = rgbwfuse.NoiseModel(5, 100)
OPTIONS = {"noise": NOISE, "skip_cfa_check": True}


@pytest.fixture
def weights_directory(tmp_path, monkeypatch):
    """A weights directory with only the fusion and Bayer weights of `lite`."""
    directory, weights = tmp_path / "weights", find_pretrained_weights("lite")
    directory.mkdir()
    for path in (weights["fusion"], weights["bayer"]):
        (directory / path.name).write_bytes(path.read_bytes())
    monkeypatch.setattr("rgbwfuse.networks.pretrained.WEIGHTS_DIRECTORY", directory)
    return directory


def write_checkpoint(path, method, **header):
    network = build_perturbed_network(method)
    save_model(path, network, ModelInfo(method=method, config=network.config.model_dump(), **header))
    return path


def test_a_network_without_a_weights_file_is_untrained(weights_directory):
    with pytest.raises(RgbwError, match="large has no weights"):
        rgbwfuse.load_fuser("large")
    assert rgbwfuse.measure_method("large", frame=(32, 32))["parameters"] > 1e6


def test_a_weights_file_makes_its_method_available(weights_directory):
    path = write_checkpoint(weights_directory / "large.safetensors", "large")
    assert (rgbwfuse.fuse(BAYER, WHITE, "large", **OPTIONS) == rgbwfuse.fuse(BAYER, WHITE, path, **OPTIONS)).all()
    rows = json.loads(run_cli("methods", "--json"))
    assert {row["method"] for row in rows if row["shipped weights"]} == {"lite", "large"}


def test_the_default_method_is_classical_for_a_task_without_weights(weights_directory):
    expected = rgbwfuse.fuse(BAYER, method="classical", sensor=QUAD, **OPTIONS)
    assert (rgbwfuse.fuse(BAYER, sensor=QUAD, **OPTIONS) == expected).all()
    with pytest.raises(RgbwError, match="no shipped weights for quad-remosaic"):
        rgbwfuse.fuse(BAYER, method="lite", sensor=QUAD, **OPTIONS)


def test_a_weights_file_becomes_the_default_for_its_task(weights_directory):
    path = write_checkpoint(weights_directory / "lite-quad.safetensors", "lite", cell=str(QUAD.network_grid.cell))
    expected = rgbwfuse.fuse(BAYER, method=path, sensor=QUAD, **OPTIONS)
    assert (rgbwfuse.fuse(BAYER, sensor=QUAD, **OPTIONS) == expected).all()


@pytest.mark.parametrize("method", ["lite", "live", "large"])
def test_only_the_bayer_weights_are_loaded_for_a_bayer_sensor(weights_directory, method):
    sensor = Sensor(Cell.parse("GB/RG"), 64, 1023)
    (weights_directory / f"{method}.safetensors").write_bytes(b"not a checkpoint")
    expected = rgbwfuse.fuse(BAYER, None, weights_directory / "lite-bayer.safetensors", sensor=sensor, **OPTIONS)
    assert (rgbwfuse.fuse(BAYER, None, method, sensor=sensor, **OPTIONS) == expected).all()


@pytest.mark.parametrize("method", ["live", "large"])
def test_a_constant_white_frame_goes_to_the_fusion_weights_of_lite(weights_directory, method):
    white = np.full_like(WHITE, 1023)
    (weights_directory / f"{method}.safetensors").write_bytes(b"not a checkpoint")
    expected = rgbwfuse.fuse(BAYER, white, weights_directory / "lite.safetensors", **OPTIONS)
    assert (rgbwfuse.fuse(BAYER, white, method, **OPTIONS) == expected).all()


def test_a_callable_is_wrapped_once_and_has_no_known_cost():
    fuser = rgbwfuse.load_fuser(lambda frame: frame.white)
    assert rgbwfuse.load_fuser(fuser) is fuser
    assert (fuser(RgbwFrame(BAYER, WHITE)) == WHITE).all()
    assert fuser.measure_cost(fuser.default_sensor) == (None, None)
