"""An accelerator for tests. Its tensors report the meta device but hold values, and it logs every transfer.

Like CUDA it rejects operators that mix its tensors with the host's, and its tensors cannot be read as arrays. It also
rejects arithmetic and indexing on uint16, which torch implements only in part.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
_ATEN = torch.ops.aten
_COPIES = _ATEN._to_copy, _ATEN.copy_
_UINT16_OPERATORS = *_COPIES, _ATEN.clone, _ATEN.empty, _ATEN.new_empty
_READ_BACKS = _ATEN._local_scalar_dense, _ATEN.equal


class _DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host_tensor):
        layout = {"strides": host_tensor.stride(), "storage_offset": host_tensor.storage_offset()}
        tensor = cls._make_wrapper_subclass(cls, host_tensor.shape, **layout, dtype=host_tensor.dtype, device=DEVICE)
        tensor.host_tensor = host_tensor
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        raise AssertionError(f"{operator} was called outside `SimulatedDevice`")


class SimulatedDevice(TorchDispatchMode):
    """A context in which `DEVICE` computes. `uploads` and `read_backs` list the dtype and size of each transfer."""

    def __init__(self):
        super().__init__()
        self.uploads, self.read_backs = [], []

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # importing it takes seconds

    def clear_transfers(self):
        self.uploads, self.read_backs = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, packet = dict(kwargs or {}), operator.overloadpacket
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        is_on_device = any(isinstance(tensor, _DeviceTensor) for tensor in inputs)
        if packet in _COPIES:
            source = args[packet is _ATEN.copy_]
            is_on_device = kwargs.get("device", args[0].device) == DEVICE
            if is_on_device != isinstance(source, _DeviceTensor):
                (self.uploads if is_on_device else self.read_backs).append((source.dtype, source.numel()))
        elif is_on_device:
            assert all(isinstance(x, _DeviceTensor) or not x.ndim for x in inputs), f"{operator} mixes devices"
            if not operator.is_view and packet not in _UINT16_OPERATORS:
                assert all(tensor.dtype != torch.uint16 for tensor in inputs), f"{operator} is called on uint16"
            if packet in _READ_BACKS:
                self.read_backs.append((args[0].dtype, 1))
        if kwargs.get("device") is not None:
            is_on_device, kwargs["device"] = kwargs["device"] == DEVICE, torch.device("cpu")
        host_args, host_kwargs = tree_map_only(_DeviceTensor, lambda tensor: tensor.host_tensor, (args, kwargs))
        result = operator(*host_args, **host_kwargs)
        if operator._schema.is_mutable:
            return kwargs.get("out", args[0])
        return tree_map_only(torch.Tensor, _DeviceTensor, result) if is_on_device else result
