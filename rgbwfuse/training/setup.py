"""Prepare a training run: torch's settings and the initial model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.formats.tensors import load_weights
from rgbwfuse.networks.checkpoint import load_model
from rgbwfuse.networks.network import Network
from rgbwfuse.networks.registry import LITE_V1, NETWORKS, build_network
from rgbwfuse.networks.task_adapter import TaskAdapter
from rgbwfuse.runtime.buffers import enable_buffer_pool
from rgbwfuse.runtime.device import disable_inference_mode
from rgbwfuse.runtime.precision import configure_cuda_training
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.training.finetune import apply_finetune_defaults, resolve_initial_weights
from rgbwfuse.training.recipe import Recipe
from rgbwfuse.training.step import resolve_dtype, seed_torch

# A mosaic needs correction even if it has no noise.
_REMOSAIC_SETTINGS = {method: {"remosaic": True} for method in ("lite", "large", "live")} | {LITE_V1: {"grain": True}}
_DEFAULT_CLIP_FRAME_COUNT = 8


def check_process_count(recipe: Recipe, process_count: int) -> None:
    """Raise if `recipe` cannot run in `process_count` processes."""
    micro_batch_count = recipe.optimizer.accumulate * process_count
    if recipe.data.batch % micro_batch_count:
        raise RgbwError(f"data.batch must be a multiple of {micro_batch_count}: processes times optimizer.accumulate")
    if recipe.cuda_graph and process_count > 1:
        raise RgbwError(f"cuda_graph supports one process, but this run has {process_count}; set cuda_graph = false")


@contextmanager
def configure_torch(recipe: Recipe, device: torch.device) -> Iterator[None]:
    """Enable gradients and the recipe's CUDA settings. On exit, restore the caller's settings and RNG state."""
    accelerators = [] if device.type == "cpu" else [device]
    forked_rng = torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda")
    with disable_inference_mode(), torch.enable_grad(), forked_rng, enable_buffer_pool(), ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(configure_cuda_training(use_tf32=resolve_dtype(recipe, device) == torch.float32))
        yield


def _get_network_settings(method: str, recipe: Recipe, sensor: Sensor) -> dict[str, Any]:
    return recipe.network if sensor.binned else _REMOSAIC_SETTINGS.get(method, {}) | recipe.network


def _load_initial_network(init: str, recipe: Recipe, sensor: Sensor, device: torch.device) -> tuple[nn.Module, Recipe]:
    """Return the network in the checkpoint `init`, and `recipe` with its configuration and fine-tuning defaults."""
    path = resolve_initial_weights(init, sensor)
    network, info = load_model(path, recipe.method, recipe.network)
    method = LITE_V1 if info.method == LITE_V1 else recipe.method
    config = info.config | _get_network_settings(method, recipe, sensor)
    with prefix_errors(path):
        recipe = apply_finetune_defaults(recipe, info, sensor, device)
        if config != info.config:  # fusion weights for a remosaic task
            weights = network.state_dict()
            network = build_network(method, settings=config)
            load_weights(network, weights)
    return network, recipe.model_copy(update={"method": method, "network": config})


def build_initial_model(
    recipe: Recipe, sensor: Sensor, device: torch.device, use_init: bool
) -> tuple[TaskAdapter, Recipe]:
    """Return the initial model, and `recipe` with the network configuration, patch size and frame count resolved."""
    seed_torch(recipe.seed, device)
    if recipe.init and use_init:
        network, recipe = _load_initial_network(recipe.init, recipe, sensor, device)
        config = recipe.network
    else:
        config = _get_network_settings(recipe.method, recipe, sensor)
        network = build_network(recipe.method, recipe.size, config)
    if isinstance(network, Network) and recipe.method in NETWORKS:
        config = network.config.model_dump()
    model = TaskAdapter(network, sensor.network_grid)
    padding = -recipe.data.patch % model.multiple
    if padding and "patch" in recipe.data.model_fields_set:
        raise RgbwError(f"data.patch must be a multiple of {model.multiple} for {recipe.method}")
    if recipe.data.frames > 1 and not model.spec.takes_state:
        raise RgbwError(f"data.frames is for a network that keeps a state, and {recipe.method} keeps none")
    updates = {"patch": recipe.data.patch + padding}
    if model.spec.takes_state and "frames" not in recipe.data.model_fields_set:
        updates["frames"] = _DEFAULT_CLIP_FRAME_COUNT
    model.check_network(updates["patch"], device)
    return model, recipe.model_copy(update={"network": config, "data": recipe.data.model_copy(update=updates)})
