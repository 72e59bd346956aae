"""Builders shared by the tests of the training step."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import rgbwfuse
from rgbwfuse.networks.task_adapter import TaskAdapter
from rgbwfuse.runtime.distributed import DistributedContext
from rgbwfuse.training.recipe import load_recipe
from rgbwfuse.training.step import TrainingState

CPU = torch.device("cpu")
SMALL_NETWORK = {"widths": (16, 16, 16), "encoders": (2, 0, 2), "decoders": (0, 1)}
ALL_LOSS_TERMS = {
    "loss.raw": {"psnr": 0.1, "l1": 1, "charbonnier": 1, "grain": 0.2, "grid": 10},
    "loss.isp": {"psnr": 1, "ssim": 20, "texture": 0.5, "lpips": 1},
    "loss.lpips_layers": 2,
}


def build_state(method="lite", settings=None, device=CPU, sensor="fusion", network_settings=SMALL_NETWORK):
    """Return a `TrainingState` with seeded weights, none of which is zero, so that every parameter gets a gradient."""
    torch.manual_seed(0)
    network = rgbwfuse.build_network(method, settings=network_settings)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.01)
    model = TaskAdapter(network, rgbwfuse.read_sensor(sensor).network_grid)
    return TrainingState(model, load_recipe(method, settings), device, DistributedContext())


def make_batch(device=CPU, frame_count=1, size=32, batch_size=2, seed=0):
    """Return a batch with the inputs of both fusion and remosaic."""
    generator, shape = torch.Generator().manual_seed(seed), (batch_size, frame_count, size, size)
    truth = 0.2 + 0.1 * torch.rand(shape, generator=generator)
    batch = {name: truth + 0.02 * torch.randn(shape, generator=generator) for name in ("bayer", "white", "mosaic")}
    batch |= {"truth": truth, "gains": torch.ones(batch_size, 3), "ccm": torch.eye(3).repeat(batch_size, 1, 1)}
    batch |= {"noise": torch.full((batch_size, 2), 3e-4), "grain": torch.full((batch_size, 2), 1e-6)}
    return {name: tensor.to(device) for name, tensor in batch.items()}


def flatten_weights(network):
    return torch.cat([parameter.detach().flatten() for parameter in network.parameters()]).cpu()


class OperatorRecorder(TorchDispatchMode):
    """Records each operator call as its name and the device types of its non-empty arguments and results."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        self.calls.append((str(operator), {tensor.device.type for tensor in tensors if tensor.numel()}))
        return result
