"""The baseline for scoring speed: the challenge's protocol in eager torch, on the authors' own network classes.

Like the organizers' program, it renders whole frames, renders the ground truth again for each gain, and passes each
render through PNG. It scores the GBRG frames in INPUT/res against INPUT/ref, and writes the mean M4 to
OUTPUT/scores.json.

    python benchmarks/reference_scorer.py INPUT OUTPUT
"""

import json
import os
import runpy
import sys
import types
import warnings
from importlib.metadata import distribution
from pathlib import Path

import cv2
import lpips
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import rgbwfuse
from rgbwfuse.formats.tensors import read_packaged, read_tensors
from rgbwfuse.metrics.backbones import locate_alexnet

GAMMA = 2.2
LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def load_demosaicnet() -> nn.Module:
    """Return the package's network, with zero padding. Its import needs `pkg_resources`, which setuptools dropped."""
    sys.modules["pkg_resources"] = types.SimpleNamespace(resource_filename=lambda *names: "")
    definitions = runpy.run_path(str(distribution("demosaicnet").locate_file("demosaicnet/modules.py")))
    network = definitions["BayerDemosaick"](pretrained=False, pad=True)
    network.load_state_dict(read_packaged("demosaicnet", "demosaicnet/data/bayer.pth"))
    return network


def load_lpips() -> nn.Module:
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # the package's heads are in torch's legacy format
    with warnings.catch_warnings(action="ignore"):
        network = lpips.LPIPS(net="alex", pnet_rand=True, verbose=False)
    tensors = read_tensors(locate_alexnet(None))[0]
    network.net.load_state_dict({key: tensors["features." + key.partition(".")[2]] for key in network.net.state_dict()})
    return network


def render_frame(raw: np.ndarray, dataset: rgbwfuse.Dataset, scene: rgbwfuse.Scene, network: nn.Module) -> Tensor:
    """Return the (1, 3, H, W) display image of `raw`, in 0..1."""
    encoded = np.pad(dataset.sensor.levels.to_unit(raw).clip(0, 1) ** (1 / GAMMA), 1, "reflect")
    color_indices = rgbwfuse.Cell.parse("GRBG").tiled(*encoded.shape)
    sparse = torch.from_numpy(np.stack([encoded * (color_indices == index) for index in range(3)]))
    camera = network(sparse[None])[0, :, 1:-1, 1:-1].clamp(0, 1).permute(1, 2, 0).numpy() ** GAMMA
    profile = scene.profile()
    linear = ((camera * profile.gains).clip(0, 1) @ profile.ccm.T).clip(0, 1)
    png = cv2.imencode(".png", (255 * linear ** (1 / GAMMA)).astype(np.uint8))[1]
    return torch.from_numpy(cv2.imdecode(png, cv2.IMREAD_UNCHANGED)).permute(2, 0, 1)[None] / 255


def compute_ssim(prediction: Tensor, target: Tensor) -> float:
    weights = 255 * torch.tensor(LUMA_WEIGHTS)[:, None, None]
    x, y = ((image * weights).sum(1, keepdim=True).round().double() for image in (prediction, target))
    taps = torch.from_numpy(cv2.getGaussianKernel(11, 1.5))
    window = (taps @ taps.T)[None, None]
    mean_x, mean_y = F.conv2d(x, window), F.conv2d(y, window)
    variance_sum = F.conv2d(x * x, window) + F.conv2d(y * y, window) - mean_x**2 - mean_y**2
    covariance = F.conv2d(x * y, window) - mean_x * mean_y
    luminance = (2 * mean_x * mean_y + 2.55**2) / (mean_x**2 + mean_y**2 + 2.55**2)
    return float((luminance * ((2 * covariance + 7.65**2) / (variance_sum + 7.65**2)).clamp_min(0)).mean())


def compute_kld(prediction: np.ndarray, target: np.ndarray, white: int) -> float:
    divergences = []
    for row, column in np.ndindex(2, 2):
        planes = [frame[row::2, column::2].ravel() for frame in (prediction, target)]
        p, q = (np.maximum(np.bincount(plane, minlength=white + 1), 1) / plane.size for plane in planes)
        divergences.append(np.sum((p - q) * np.log(p / q)) / 2)
    return float(np.mean(divergences))


@torch.no_grad()
def main(input_directory: Path, output_directory: Path) -> None:
    dataset = rgbwfuse.read_dataset(input_directory / "ref")
    demosaicnet, lpips_network = load_demosaicnet(), load_lpips()
    m4_values = []
    for scene in dataset.scenes:
        for gain in dataset.gains:
            frames = rgbwfuse.read_bin(input_directory / f"res/{scene.name}_{gain}db.bin"), dataset.truth(scene)
            prediction, target = (render_frame(raw, dataset, scene, demosaicnet) for raw in frames)
            psnr = -10 * float((F.mse_loss(prediction, target) + 1e-8).log10())
            distance = float(lpips_network(prediction, target, normalize=True))
            kld = compute_kld(*frames, dataset.sensor.levels.white)
            m4_values.append(psnr * compute_ssim(prediction, target) * 2 ** (1 - distance - kld))
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / "scores.json").write_text(json.dumps({"M4": np.mean(m4_values)}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
