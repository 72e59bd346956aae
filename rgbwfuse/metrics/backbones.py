"""Locate or download the pretrained backbone of LPIPS, and check whether it has the standard weights."""

import hashlib
import os
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.formats.tensors import read_tensors
from rgbwfuse.metrics.lpips import LAYER_COUNT, Lpips
from rgbwfuse.progress import log, open_progress_bar
from rgbwfuse.runtime.device import disable_inference_mode
from rgbwfuse.storage.files import File, PathLike

ALEXNET_URL = "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth"
VGG_FILE = ("timm/vgg16.tv_in1k", "model.safetensors")
_CONNECT_TIMEOUT_SECONDS = 4
_READ_TIMEOUT_SECONDS = 20
_MAX_RETRIES = 3
# By backbone: the size of a test image pair on which every weight has an effect, and its standard distance.
_REFERENCE_DISTANCES = {"alex": (64, 0.234485), "vgg": (32, 0.475646)}
_DISTANCE_TOLERANCE = 2e-4  # the tolerance between this LPIPS and the official scorer's


class BackboneUnavailable(RgbwError):
    """The weights are not cached and cannot be downloaded."""


def _download_weights(url: str, name: str, advice: str, sha256_prefix: str = "") -> Path:
    """Return the path of the file `name` in torch hub's cache, after downloading it from `url` if it is absent.

    HTTP 408, 429 and transient 5xx responses are retried, but connection errors are not. `torch.hub` has no timeout,
    and `hf_hub_download` retries an unreachable host for 23 seconds or more, so neither is used.
    """
    path = Path(torch.hub.get_dir(), "checkpoints", name)
    if path.exists():
        return path
    from huggingface_hub.utils import http_stream_backoff, httpx

    log.info("Downloading %s to %s", url, path)
    timeout = httpx.Timeout(_READ_TIMEOUT_SECONDS, connect=_CONNECT_TIMEOUT_SECONDS)
    request = http_stream_backoff("GET", url, timeout=timeout, max_retries=_MAX_RETRIES, retry_on_exceptions=())
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with request as response, TemporaryDirectory(dir=path.parent) as staging_directory:
            response.raise_for_status()
            staged, checksum = Path(staging_directory, name), hashlib.sha256()
            byte_count = int(response.headers.get("Content-Length", 0))
            with staged.open("wb") as stream, open_progress_bar("Downloading") as update:
                for chunk in response.iter_bytes():
                    stream.write(chunk)
                    checksum.update(chunk)
                    update(response.num_bytes_downloaded / byte_count if byte_count else 0, "")
            if not checksum.hexdigest().startswith(sha256_prefix):
                raise RgbwError(f"its SHA-256 does not start with {sha256_prefix}")
            read_tensors(staged, "features.")  # do not cache a proxy's error page
            return staged.replace(path)
    except (OSError, httpx.HTTPError, ValueError) as error:  # ValueError: invalid weights or an undecodable error page
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise BackboneUnavailable(f"the LPIPS weights {url} could not be downloaded ({cause}). {advice}") from error


def locate_alexnet(weights: PathLike | None = None) -> Path:
    """Return `weights`, else the path in RGBWFUSE_ALEXNET, else torch hub's file, which is downloaded if absent."""
    if weights := weights or os.environ.get("RGBWFUSE_ALEXNET"):
        return Path(weights)
    name = ALEXNET_URL.rpartition("/")[2]
    advice = (
        "Pass that file with `lpips_weights=FILE` or RGBWFUSE_ALEXNET, "
        "or use `lpips=vgg` (not the official metric) or `lpips=none`"
    )
    return _download_weights(ALEXNET_URL, name, advice, sha256_prefix=Path(name).stem.rpartition("-")[2])


def locate_vgg() -> Path:
    """Return the path of VGG16 in the Hugging Face cache, else in torch hub's, where it is downloaded if absent."""
    import huggingface_hub as hub

    if isinstance(cached := hub.try_to_load_from_cache(*VGG_FILE), str):
        return Path(cached)
    advice = "Pass a VGG16 file with `lpips_weights=FILE`, or use `lpips=none`"
    return _download_weights(hub.hf_hub_url(*VGG_FILE), "vgg16.tv_in1k.safetensors", advice)


@lru_cache(maxsize=2)
def _load_cached(
    backbone: str, path: Path, mtime_ns: int, device: torch.device, layer_count: int, dtype: torch.dtype
) -> Lpips:
    """Return the network, independent of the caller's inference mode and default dtype. `mtime_ns` is a cache key."""
    with disable_inference_mode():
        tensors = read_tensors(path, "features.")[0]
        with prefix_errors(path):
            network = Lpips(backbone, tensors, layer_count).to(device, torch.float32)
        network.load_state_dict(tensors, strict=False)  # a 16-bit default dtype has rounded the first copy
        network.features.to(dtype)
        return network


def load_lpips(
    backbone: str,
    weights: PathLike | None,
    device: torch.device,
    layer_count: int = LAYER_COUNT,
    dtype: torch.dtype = torch.float32,
) -> Lpips | None:
    """Return the first `layer_count` compared layers of `backbone` ("alex" or "vgg") in `dtype`, or None for "none"."""
    if backbone not in ("alex", "vgg", "none"):
        raise RgbwError(f"{backbone!r} is not an LPIPS backbone; choose from alex, vgg, none")
    if backbone == "none":
        return None
    path = locate_alexnet(weights) if backbone == "alex" else Path(weights or locate_vgg())
    return _load_cached(backbone, path, os.stat(File.of(path).label).st_mtime_ns, device, layer_count, dtype)


def classify_backbone(network: Lpips) -> str:
    """Return "alex" for the official AlexNet, "vgg" for torchvision's VGG16, and "unofficial" for any other weights.

    It compares the distance of a fixed image pair with a reference value. Unlike a hash, that is format-independent.
    """
    size, expected = _REFERENCE_DISTANCES[network.backbone]
    y, x, channel = np.mgrid[:size, :size, :3]
    rings, stripes = (x * x + y * y) // (3 + channel) * 5, 31 * x + 17 * y * (1 + channel) + x * y
    prediction, target = ((pattern % 256).astype(np.uint8) for pattern in (rings, stripes))
    distance = network.compute_distances([prediction], target)[0]
    return network.backbone if abs(distance - expected) <= _DISTANCE_TOLERANCE else "unofficial"
