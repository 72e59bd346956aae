"""Optimizers and learning rate schedules.

An update never synchronizes with the host: its learning rate and its skip condition are tensors on the device. All
state is allocated in the constructor and then changed in place, so that a CUDA graph can capture the update.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from rgbwfuse.runtime.device import use_full_precision
from rgbwfuse.training.recipe import Optimizer

_ITERATION_COUNT = 5
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.775, 2.0315  # Jordan's Newton-Schulz coefficients
_MIN_MATRIX_SIZE = 12  # rows and columns; Muon leaves smaller weights to AdamW
_FUSED_DEVICE_TYPES = ("cpu", "cuda", "meta")


def _compute_newton_schulz_product(gram: Tensor) -> Tensor:
    """Return P such that P @ X is X after the Newton-Schulz iterations, from the (N, R, R) Gram matrices X @ X.T."""
    linear_term = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device) * _LINEAR
    product = factor = torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC).add_(linear_term)
    for _ in range(_ITERATION_COUNT - 1):
        gram = factor.bmm(gram).bmm(factor)
        factor = torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC).add_(linear_term)
        product = factor.bmm(product)
    return product


def _apply_newton_schulz(batches: Sequence[Tensor]) -> list[Tensor]:
    """Move the singular values of each (N, R, C) batch of matrices, R <= C, toward 1.

    The iteration runs on the Gram matrices, once for all batches with equal R. That requires IEEE float32.
    """
    results = [x / (torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) + 1e-12) for x in batches]
    for row_count in {x.shape[1] for x in batches}:
        indices = [index for index, x in enumerate(batches) if x.shape[1] == row_count]
        grams = [results[index].bmm(results[index].mT) for index in indices]
        products = _compute_newton_schulz_product(torch.cat(grams)).split([len(gram) for gram in grams])
        for index, product in zip(indices, products, strict=True):
            results[index] = product.bmm(results[index])
    return results


class _ShapeGroup:
    """Parameters of one shape, with their momenta and updates stacked along a new first dimension."""

    def __init__(self, parameters: list[Tensor]) -> None:
        first = torch.empty_like(parameters[0])
        self.parameters, self._is_tall = parameters, len(first) > first[0].numel()
        self.momenta = first.new_zeros(len(parameters), len(first), first[0].numel())
        # With the parameters' own strides, one foreach kernel applies all updates.
        strides = (first.numel(), *first.stride())
        self._stacked_updates = first.new_empty_strided((len(parameters), *first.shape), strides)
        self.updates = self._stacked_updates.unbind()

    def compute_directions(self, momentum: float, is_finite: Tensor) -> Tensor:
        """Update the momenta if `is_finite`, and return the Nesterov directions with no more rows than columns."""
        gradients = torch.stack([torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters])
        gradients = gradients.flatten(2).where(is_finite, self.momenta)
        directions = gradients.lerp(self.momenta.lerp_(gradients, 1 - momentum), momentum)
        return directions.mT if self._is_tall else directions

    def set_updates(self, directions: Tensor, learning_rate: Tensor) -> None:
        """Scale the orthogonalized `directions` to the RMS of an AdamW update, and store them in `updates`."""
        step_size = learning_rate * (0.2 * math.sqrt(directions.shape[2]))
        matrices = directions.mT if self._is_tall else directions
        self._stacked_updates.copy_((matrices * step_size).reshape(self._stacked_updates.shape))


class Muon:
    """Orthogonalized momentum (Jordan et al. 2024), scaled to the size of AdamW's updates (Liu et al. 2025).

    Unlike `torch.optim.Muon` it accepts convolutions, each as one matrix. `state` has one entry for each parameter.
    """

    def __init__(self, parameters: Iterable[Tensor], momentum: float, weight_decay: float) -> None:
        self._momentum, self._weight_decay = momentum, weight_decay
        parameter_list = list(parameters)
        by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for parameter in parameter_list:
            by_shape[parameter.shape].append(parameter)
        self._groups = list(map(_ShapeGroup, by_shape.values()))
        momenta = {p: m for group in self._groups for p, m in zip(group.parameters, group.momenta, strict=True)}
        self.state = [{"momentum": momenta[parameter]} for parameter in parameter_list]

    @torch.no_grad()
    def step(self, learning_rate: Tensor, is_finite: Tensor) -> None:
        """Update the parameters that have a gradient. Nothing changes if the scalar `is_finite` is false."""
        updates = {
            parameter: update
            for group in self._groups
            for parameter, update in zip(group.parameters, group.updates, strict=True)
            if parameter.grad is not None
        }
        if not updates:
            return
        learning_rate = learning_rate * is_finite
        with use_full_precision(learning_rate.device):
            directions = [group.compute_directions(self._momentum, is_finite) for group in self._groups]
            directions = _apply_newton_schulz(directions)
        for group, direction in zip(self._groups, directions, strict=True):
            group.set_updates(direction, learning_rate)
        torch.foreach.mul_(list(updates), 1 - learning_rate * self._weight_decay)
        torch.foreach.sub_(list(updates), list(updates.values()))


class AdamW:
    """torch's AdamW kernel behind the interface of `Muon`."""

    def __init__(self, parameters: Iterable[Tensor], betas: tuple[float, float], weight_decay: float) -> None:
        self._parameters, self._betas, self._weight_decay = list(parameters), betas, weight_decay
        self._is_fused = self._parameters[0].device.type in _FUSED_DEVICE_TYPES
        self.state = [
            {
                "step": torch.zeros((), dtype=torch.float32, device=parameter.device if self._is_fused else "cpu"),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
            for parameter in self._parameters
        ]

    @torch.no_grad()
    def step(self, learning_rate: Tensor, is_finite: Tensor) -> None:
        """See `Muon.step`. On a device without the fused kernel, this reads both arguments back."""
        if not (self._is_fused or is_finite):
            return
        states = {p: state for p, state in zip(self._parameters, self.state, strict=True) if p.grad is not None}
        adamw(
            list(states),
            [parameter.grad for parameter in self._parameters if parameter.grad is not None],
            exp_avgs=[state["exp_avg"] for state in states.values()],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states.values()],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states.values()],
            fused=self._is_fused,
            found_inf=(~is_finite).float() if self._is_fused else None,
            amsgrad=False,
            beta1=self._betas[0],
            beta2=self._betas[1],
            lr=learning_rate if self._is_fused else learning_rate.item(),
            weight_decay=self._weight_decay,
            eps=1e-8,
            maximize=False,
        )


def build_optimizers(network: nn.Module, settings: Optimizer) -> list[AdamW | Muon]:
    """With Muon, AdamW updates the biases and small matrices, without weight decay. Run states store this order."""
    uses_muon = settings.name == "muon"
    matrices: list[Tensor] = []
    others: list[Tensor] = []
    for parameter in network.parameters():
        is_matrix = parameter.dim() > 1 and min(len(parameter), parameter[0].numel()) >= _MIN_MATRIX_SIZE
        if parameter.requires_grad:
            (matrices if uses_muon and is_matrix else others).append(parameter)
    optimizers: list[AdamW | Muon] = []
    if others:
        optimizers.append(AdamW(others, settings.betas, 0 if uses_muon else settings.weight_decay))
    if matrices:
        optimizers.append(Muon(matrices, settings.betas[0], settings.weight_decay))
    return optimizers


def compute_learning_rate(settings: Optimizer, progress: float) -> float:
    """Return the learning rate at `progress`, the completed fraction of the run."""
    decay_progress = max(progress - settings.hold, 0) / max(1 - settings.hold, 1e-9)
    decay_factor = {
        "linear": 1 - decay_progress,
        "cosine": (1 + math.cos(math.pi * decay_progress)) / 2,
        "halve": 0.5 ** sum(progress >= milestone for milestone in settings.milestones),
        "constant": 1,
    }[settings.schedule]
    warmup_factor = min(progress / settings.warmup + 0.01, 1) if settings.warmup else 1
    return warmup_factor * (settings.final_lr + (settings.lr - settings.final_lr) * decay_factor)
