import copy
import gc
import hashlib
import os
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import settings
from safetensors.torch import save, save_file
from skimage import data

import rgbwfuse
from rgbwfuse.formats.image import encode_image
from rgbwfuse.onnx.graph import trace_graph
from rgbwfuse.scoring.scorer import Scorer
from tests.support import SHARED, strip_scene_tags

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # for the tests that import onnxruntime themselves
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
gc.set_threshold(100_000)  # at the default of 2,000, cycle collection takes a tenth of the CPU time
REAL_ALEXNET = os.environ.get("RGBWFUSE_ALEXNET")


@pytest.fixture(scope="session", autouse=True)
def _trace_each_model_once():
    """Reuse the ONNX trace of an equal `lite` or `live`, which takes most of an export's time."""
    graphs = {}

    def trace_cached(wrapper, size):
        if not wrapper.core_inputs:
            return trace_graph(wrapper, size)
        tensors = {name: tensor.contiguous() for name, tensor in wrapper.state_dict().items()}
        key = hashlib.sha256(save(tensors)).digest(), wrapper.model.network.config, wrapper.model.grid, size
        if key not in graphs:
            graphs[key] = trace_graph(wrapper, size)
        return copy.deepcopy(graphs[key])

    with mock.patch("rgbwfuse.workflows.export.trace_graph", trace_cached):
        yield


@pytest.fixture(scope="session")
def seeded_alexnet(tmp_path_factory):
    import torchvision

    torch.manual_seed(0)
    with torch.device("meta"):
        features = torchvision.models.alexnet().features
    tensors = {f"features.{name}": torch.randn(value.shape) * 0.05 for name, value in features.state_dict().items()}
    path = tmp_path_factory.mktemp("weights") / "alexnet.safetensors"
    save_file(tensors, path)
    return path


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory, seeded_alexnet):
    os.environ["RGBWFUSE_ALEXNET"] = os.path.abspath(REAL_ALEXNET or seeded_alexnet)
    os.environ["RGBWFUSE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def real_alexnet():
    """For tests of figures called LPIPS and M4, which no other weights may give."""
    if not REAL_ALEXNET:
        pytest.skip("needs the official AlexNet in RGBWFUSE_ALEXNET")


@pytest.fixture
def old_weight_files(monkeypatch):
    """Lets the programs that we compare with load the weights of `lpips` and `demosaicnet` on torch 2.16."""
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the challenge's data in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def official(shared):
    return rgbwfuse.Scorer(lpips_weights=shared / "weights/alexnet-features.safetensors")


@pytest.fixture(scope="session")
def photos(tmp_path_factory) -> Path:
    directory = tmp_path_factory.mktemp("photos")
    images = [data.astronaut()[:256, 130:290], data.coffee()[100:356, 200:360], data.chelsea()[:256, 100:260]]
    for index, image in enumerate(images):
        (directory / f"{index}.png").write_bytes(encode_image(np.ascontiguousarray(image.swapaxes(0, 1))))
    return directory


@pytest.fixture(scope="session")
def dataset(tmp_path_factory, photos) -> Path:
    """Three scenes of 128x80."""
    directory = tmp_path_factory.mktemp("sets") / "dataset"
    rgbwfuse.synth(photos, directory, seed=1)
    strip_scene_tags(directory)
    return directory


@pytest.fixture(scope="session")
def mosaics(tmp_path_factory, photos) -> Path:
    """Three RGBW remosaic scenes of 256x160."""
    directory = tmp_path_factory.mktemp("sets") / "mosaics"
    rgbwfuse.synth(photos, directory, sensor="rgbw-remosaic", seed=1)
    return strip_scene_tags(directory)


@pytest.fixture(scope="session")
def submission(tmp_path_factory, dataset) -> Path:
    directory = tmp_path_factory.mktemp("entries") / "classical"
    rgbwfuse.fuse_dataset(dataset, directory, "classical")
    return directory


@pytest.fixture
def empty_cache(tmp_path, monkeypatch) -> Path:
    monkeypatch.setenv("RGBWFUSE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def renders(monkeypatch):
    """The frames that scoring renders whole."""
    rendered_frames, original = [], Scorer.render_frame

    def record_frame(scorer, frame, profile, sensor):
        rendered_frames.append(frame.tobytes())
        return original(scorer, frame, profile, sensor)

    monkeypatch.setattr(Scorer, "render_frame", record_frame)
    return rendered_frames
