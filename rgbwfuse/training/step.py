"""A network in training: its update step, its exponential moving average (EMA), and its state as tensors.

A step copies nothing between host and device. Its results accumulate on the device until `read_statistics`.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rgbwfuse.errors import RgbwError
from rgbwfuse.formats.tensors import load_weights
from rgbwfuse.networks.network import Network
from rgbwfuse.networks.task_adapter import TaskAdapter
from rgbwfuse.runtime.device import has_bfloat16, use_full_precision
from rgbwfuse.runtime.distributed import DistributedContext
from rgbwfuse.training.losses import CompositeLoss
from rgbwfuse.training.optimizers import build_optimizers
from rgbwfuse.training.recipe import Recipe

MicroBatches = Sequence[Mapping[str, Tensor]]
_WARMUP_STEP_COUNT = 3
# The loss is a mean, so its gradient shrinks with the batch's pixel count. A loss scale of that count divided by this
# keeps the gradients in float16 DemosaicNet and LPIPS between underflow and overflow at any batch size.
_PIXELS_PER_LOSS_SCALE = 1024


class StepStatistics(NamedTuple):
    """Totals since the previous read. `failure_streak` counts the latest consecutive non-finite steps, across reads."""

    loss_sum: float
    finite_count: float
    failure_streak: float


def seed_torch(seed: int, device: torch.device) -> None:
    """Seed the CPU and `device` alone. `torch.manual_seed` would seed every GPU."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def resolve_dtype(recipe: Recipe, device: torch.device) -> torch.dtype:
    """Return the dtype of the network's convolutions and matrix products on `device`."""
    if recipe.precision == "auto":
        return torch.bfloat16 if has_bfloat16(device) else torch.float32
    return getattr(torch, recipe.precision)


def select_scored_frames(frame_count: int, inner_count: int, is_static: bool) -> list[int]:
    """Return the indices of a clip's frames in the loss: the first, the last, and `inner_count` between them.

    The inner ones are random. With `is_static` they are fixed, and denser at the start, where the state changes most.
    """
    inner_count = min(inner_count, max(frame_count - 2, 0))
    if is_static:
        spare_count = frame_count - 2 - inner_count
        ranks = range(1, inner_count + 1)
        inner = [rank + round(spare_count * (rank / (inner_count + 1)) ** 2) for rank in ranks]
    else:
        inner = [index + 1 for index in torch.randperm(frame_count - 2)[:inner_count].tolist()] if inner_count else []
    return sorted({0, *inner, frame_count - 1})


def _select_targets(batch: Mapping[str, Tensor], frame_indices: list[int]) -> dict[str, Tensor]:
    """Return the ground truth and color profile of the frames `frame_indices` of each clip, as a batch of stills."""
    if len(frame_indices) == 1:
        return {name: batch[name] for name in ("truth", "gains", "ccm")}
    targets = {name: torch.stack([batch[name]] * len(frame_indices), 1).flatten(0, 1) for name in ("gains", "ccm")}
    targets["truth"] = torch.stack([batch["truth"][:, index] for index in frame_indices], 1).flatten(0, 1)[:, None]
    return targets


class CapturedStep:
    """`run_step` as one CUDA graph, to replay on batches with the shapes of `micro_batches`.

    The constructor executes `run_step` several times, so that compilation, autotuning and lazy initialization precede
    the capture. The caller must restore, in place, the state that those steps change.
    """

    def __init__(self, run_step: Callable[[MicroBatches], None], micro_batches: MicroBatches) -> None:
        self._inputs = [{name: tensor.clone() for name, tensor in batch.items()} for batch in micro_batches]
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARMUP_STEP_COUNT):
                run_step(self._inputs)
        torch.cuda.synchronize()
        self._graph = torch.cuda.CUDAGraph()
        # In the default "global" mode, an allocation in the loader's pin-memory thread would invalidate the capture.
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            run_step(self._inputs)

    def __call__(self, micro_batches: MicroBatches) -> None:
        for inputs, batch in zip(self._inputs, micro_batches, strict=True):
            for name, tensor in inputs.items():
                tensor.copy_(batch[name])
        self._graph.replay()


class TrainingState:
    def __init__(self, model: TaskAdapter, recipe: Recipe, device: torch.device, context: DistributedContext) -> None:
        self.network = network = model.to(device).train().network
        self.device, self._recipe, self._context, self._plane_names = device, recipe, context, model.plane_names
        if isinstance(network, Network):
            network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.ema_network = copy.deepcopy(network).eval()
        self._dtype = resolve_dtype(recipe, device)
        self._has_float16_loss = self._dtype != torch.float32 and device.type != "cpu"
        composite_loss = CompositeLoss(recipe.loss, device, torch.float16 if self._has_float16_loss else torch.float32)
        self._optimizers = build_optimizers(network, recipe.optimizer)
        if not self._optimizers:
            raise RgbwError(f"{recipe.method}: has no parameters to train")
        self._scaler = torch.amp.GradScaler(device.type, enabled=self._dtype == torch.float16)
        self._learning_rate, self._ema_decay = (torch.zeros((), dtype=torch.float32, device=device) for _ in range(2))
        self._statistics = torch.zeros(len(StepStatistics._fields), dtype=torch.float32, device=device)
        self._compute_loss: Callable[..., Tensor] = composite_loss.__call__
        if recipe.compile:
            network.compile(dynamic=False)
            self._compute_loss = torch.compile(self._compute_loss, dynamic=False)
        self._model: Any = DistributedDataParallel(model) if context.size > 1 else model
        self._run_step: Callable[[MicroBatches], None] = self._run_eager_step

    def prepare(self, micro_batches: MicroBatches) -> None:
        """Compile, autotune and capture the step, as far as the recipe and the device require. No state changes."""
        if not (self._recipe.compile or self.device.type == "cuda"):
            return
        snapshot = {name: tensor.clone() for name, tensor in self.get_state().items()}
        if self._recipe.cuda_graph and self.device.type == "cuda":
            self._run_step = CapturedStep(self._run_eager_step, micro_batches)
        else:
            self._run_eager_step(micro_batches)
        self.restore_state(snapshot)
        self._statistics.zero_()

    def step(self, micro_batches: MicroBatches, learning_rate: float, step_index: int) -> None:
        """Apply one update from the accumulated gradients of `micro_batches`, which are on the device."""
        self._learning_rate.fill_(learning_rate)
        self._ema_decay.fill_(min(self._recipe.optimizer.average, step_index / (step_index + 10)))
        self._run_step(micro_batches)

    def read_statistics(self) -> StepStatistics:
        """Wait for the device, and return the statistics of all processes' steps since the previous call."""
        loss_sums, finite_counts, streaks = zip(*self._context.gather(self._statistics.tolist()), strict=True)
        self._statistics[:2].zero_()
        return StepStatistics(sum(loss_sums), sum(finite_counts), max(streaks))

    def _run_eager_step(self, micro_batches: MicroBatches) -> None:
        self.network.zero_grad()
        losses = []
        for index, batch in enumerate(micro_batches):
            defers_reduction = self._context.size > 1 and index + 1 < len(micro_batches)
            with self._model.no_sync() if defers_reduction else nullcontext():
                losses.append(self._add_gradients(batch, 1 / len(micro_batches)))
        with torch.no_grad():
            self._update_weights(torch.stack(losses).mean())
            self._update_ema()

    def _enter_autocast(self) -> AbstractContextManager[object]:
        if self._dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self.device.type, self._dtype, cache_enabled=False)  # a graph cannot capture the cache

    def _add_gradients(self, batch: Mapping[str, Tensor], weight: float) -> Tensor:
        """Add `weight` times the gradient of the loss on `batch` to the parameters' gradients, and return the loss."""
        recipe, frame_count = self._recipe, batch["truth"].shape[1]
        frame_indices = select_scored_frames(frame_count, recipe.data.scored_between, recipe.cuda_graph)
        with self._enter_autocast():
            planes = [batch[name] for name in self._plane_names]
            prediction = self._model(planes, batch["noise"], batch["grain"], frame_indices).flatten(0, 1)[:, None]
        # The loss has its own backward pass, so that neither TF32 nor the static loss scale crosses into the other.
        loss_input = prediction.detach().requires_grad_()
        loss_scale = prediction.numel() / _PIXELS_PER_LOSS_SCALE if self._has_float16_loss else 1
        with use_full_precision(self.device):
            loss = self._compute_loss(loss_input, _select_targets(batch, frame_indices))
            (gradient,) = torch.autograd.grad(loss * loss_scale, loss_input)
        prediction.backward(self._scaler.scale(gradient * (weight / loss_scale)))
        return loss.detach()

    def _update_weights(self, loss: Tensor) -> None:
        """Clip the gradients and run the optimizers, unless a gradient is not finite."""
        parameters = [parameter for parameter in self.network.parameters() if parameter.grad is not None]
        if self._scaler.is_enabled():
            self._scaler.unscale_(torch.optim.Optimizer(parameters, {}))  # it uses only the list of parameters
            self._scaler.update()
        norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters])  # type: ignore[misc]
        if self._recipe.optimizer.clip:
            nn.utils.clip_grads_with_norm_(parameters, self._recipe.optimizer.clip, norm)
        has_finite_gradient = norm < math.inf
        for optimizer in self._optimizers:
            optimizer.step(self._learning_rate, has_finite_gradient)
        # With float16 a gradient overflow is expected: the scaler then reduces its scale.
        is_finite = loss.isfinite() if self._scaler.is_enabled() else loss.isfinite() & has_finite_gradient
        loss_sum, finite_count, failure_streak = self._statistics.unbind()
        loss_sum.add_(loss.nan_to_num(0, 0, 0) * is_finite)
        finite_count.add_(is_finite)
        failure_streak.add_(1).mul_(~is_finite)

    def _update_ema(self) -> None:
        averages: list[Tensor] = list(self.ema_network.parameters())
        torch.foreach.mul_(averages, self._ema_decay)
        torch.foreach.add_(averages, torch.foreach.mul(list(self.network.parameters()), 1 - self._ema_decay))
        for average, buffer in zip(self.ema_network.buffers(), self.network.buffers(), strict=True):
            average.copy_(buffer)

    def _get_optimizer_state(self) -> dict[str, dict[str, Tensor]]:
        return {
            f"optimizer{optimizer_index}:{parameter_index}": slots
            for optimizer_index, optimizer in enumerate(self._optimizers)
            for parameter_index, slots in enumerate(optimizer.state)
        }

    def get_state(self) -> dict[str, Tensor]:
        groups = {"network": self.network.state_dict(), "average": self.ema_network.state_dict()}
        groups["scaler"] = {name: torch.tensor(value) for name, value in self._scaler.state_dict().items()}
        groups |= self._get_optimizer_state()
        return {f"{group}/{name}": tensor for group, tensors in groups.items() for name, tensor in tensors.items()}

    def restore_state(self, state: Mapping[str, Tensor]) -> None:
        """Copy a result of `get_state` into the existing tensors, whose addresses a CUDA graph may hold."""
        groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in state.items():
            group, _, name = key.partition("/")
            groups[group][name] = tensor
        load_weights(self.network, groups.pop("network", {}))
        load_weights(self.ema_network, groups.pop("average", {}))
        if scaler_state := groups.pop("scaler", None):
            self._scaler.load_state_dict({name: tensor.item() for name, tensor in scaler_state.items()})
        optimizer_state = self._get_optimizer_state()
        for group, slots in groups.items():
            for name, tensor in slots.items():
                target = optimizer_state.get(group, {}).get(name)
                if target is None or target.shape != tensor.shape:
                    raise RgbwError(f"{group}/{name} does not match the recipe's optimizer")
                target.copy_(tensor)
