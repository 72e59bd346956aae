"""The initial weights of a run, and the recipe defaults for fine-tuning them."""

from pathlib import Path
from typing import Any

import torch

from rgbwfuse.errors import RgbwError
from rgbwfuse.networks.checkpoint import ModelInfo
from rgbwfuse.networks.pretrained import find_pretrained_weights
from rgbwfuse.networks.registry import is_import_path
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.training.recipe import PRETRAINED_INITS, Recipe

FINETUNE_LEARNING_RATE = 1e-4  # 1/30 of the default, at which trained weights lose M4 within a few steps


def resolve_initial_weights(init: str, sensor: Sensor) -> Path:
    """Return the path of the checkpoint that a recipe's `init` names."""
    if init not in PRETRAINED_INITS:
        return Path(init)
    method, _, task = init.partition("-")
    paths = find_pretrained_weights(method)
    if not paths:
        raise RgbwError(f"init: {method} has no shipped weights")
    return paths.get(task or sensor.task, paths["fusion"])


def get_training_config(recipe: Recipe) -> dict[str, Any]:
    """Return the tables of `recipe` that a checkpoint stores as the defaults for fine-tuning it."""
    tables = {name: getattr(recipe, name) for name in ("loss", "augment")}
    return {name: table.model_dump(mode="json", exclude={"lpips_weights"}) for name, table in tables.items()}


def _drop_external_loss_terms(loss: Any) -> dict[str, Any]:
    """Return `loss` without terms that would let a checkpoint import a user's code or download a backbone."""
    if not isinstance(loss, dict):
        return {}
    terms = {
        domain: {name: weight for name, weight in loss[domain].items() if name != "lpips" and not is_import_path(name)}
        for domain in ("raw", "isp")
        if isinstance(loss.get(domain), dict)
    }
    return loss | terms if any(any(weights.values()) for weights in terms.values()) else {}


def apply_finetune_defaults(recipe: Recipe, info: ModelInfo, sensor: Sensor, device: torch.device) -> Recipe:
    """Return `recipe` with fine-tuning defaults, if `info` was trained for the task of `sensor`. Explicit keys stay."""
    if info.grid not in (None, sensor.network_grid):
        return recipe
    explicit = recipe.model_dump(exclude_unset=True)
    has_explicit_terms = explicit.get("loss", {}).keys() & {"raw", "isp"}
    loss = {} if has_explicit_terms else _drop_external_loss_terms(info.lessons.get("loss"))
    if device.type == "cpu" and loss.get("demosaic") == "net":
        del loss["demosaic"]  # DemosaicNet makes a CPU step several times slower
    defaults = {
        "optimizer": {"lr": FINETUNE_LEARNING_RATE},
        "validation": {"lpips": "auto"},
        "augment": info.lessons.get("augment", {}),
        "loss": loss,
    }
    return Recipe.parse(explicit | {name: table | explicit.get(name, {}) for name, table in defaults.items()})
