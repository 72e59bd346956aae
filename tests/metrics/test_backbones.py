"""Only the standard weights give the official metric names, whatever torch's settings were at first use."""

import shutil
from functools import partial

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from rgbwfuse.metrics.backbones import VGG_FILE, classify_backbone, load_lpips
from rgbwfuse.metrics.scores import Scores, select_ranking_metric
from tests.runtime.support import use_default_dtype

CPU = torch.device("cpu")
CHANGES = {
    "zero": lambda name, tensor: tensor * 0,
    "last layer zero": lambda name, tensor: tensor * ("features.10" not in name),
    "trained for BGR": lambda name, tensor: tensor.flip(1) if name == "features.0.weight" else tensor,
    "transposed kernels": lambda name, tensor: tensor.mT.contiguous() if tensor.ndim == 4 else tensor,
}


@pytest.fixture(scope="module")
def alexnet(shared):
    return shared / "weights/alexnet-features.safetensors"


def test_official_alexnet_is_recognized_in_any_format(alexnet, tmp_path):
    torch.save(load_file(alexnet), tmp_path / "mine.pth")
    assert [classify_backbone(load_lpips("alex", path, CPU)) for path in (alexnet, tmp_path / "mine.pth")] == [
        "alex"
    ] * 2


def test_the_standard_vgg_is_recognized():
    path = huggingface_hub.try_to_load_from_cache(*VGG_FILE)
    if not isinstance(path, str):
        pytest.skip("needs VGG16 in the Hugging Face cache")
    assert classify_backbone(load_lpips("vgg", path, CPU)) == "vgg"


def test_random_weights_mark_the_metrics_as_unofficial(seeded_alexnet):
    label = classify_backbone(load_lpips("alex", seeded_alexnet, CPU))
    names = list(Scores(30, 1, 0, 0, label).as_dict())
    assert names == ["PSNR", "SSIM", "LPIPS-unofficial", "KLD", "M4-unofficial"]
    assert select_ranking_metric(names) == "M4-unofficial"


@pytest.mark.parametrize("change", CHANGES)
def test_altered_weights_are_unofficial(alexnet, tmp_path, change):
    save_file({name: CHANGES[change](name, tensor) for name, tensor in load_file(alexnet).items()}, tmp_path / "w.st")
    assert classify_backbone(load_lpips("alex", tmp_path / "w.st", CPU)) == "unofficial"


@pytest.mark.parametrize(
    "setting",
    [torch.inference_mode, partial(use_default_dtype, torch.float64), partial(use_default_dtype, torch.bfloat16)],
)
def test_the_settings_at_first_use_do_not_stay_with_the_network(seeded_alexnet, tmp_path, setting):
    path = shutil.copy(seeded_alexnet, tmp_path)
    with setting():
        load_lpips("alex", path, CPU)
    network, reference = (load_lpips("alex", weights, CPU) for weights in (path, seeded_alexnet))
    result, truth = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)
    assert network.compute_distances([result], truth) == reference.compute_distances([result], truth)
    image = torch.rand(1, 3, 32, 32, requires_grad=True)
    network(image, torch.zeros(1, 3, 32, 32)).backward()
    assert image.grad.any()
