"""Read ONNX files without external data, and run them in ONNX Runtime. This needs the extra `rgbwfuse[export]`."""

import os
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.storage.files import File, PathLike

SUFFIX = ".onnx"
_MAX_FILE_BYTES = 2**30
_STANDARD_DOMAINS = ("", "ai.onnx")
_TORCH_FUNCTIONS = "pkg."  # the domains of functions that torch's exporter defines in the file itself
_FATAL_ONLY = 4  # ONNX Runtime would otherwise print each error as well as raise it


def import_extra(subject: object, *modules: str) -> None:
    """Import `onnx`, `onnxruntime` and `modules`, with the runtime's telemetry off. `subject` prefixes errors."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # the only switch that takes effect before the first event
    with prefix_errors(subject, ImportError, cause="needs `pip install rgbwfuse[export]`"):
        for name in ("onnx", *modules):
            import_module(name)
        import_module("onnxruntime").disable_telemetry_events()


def _iterate_messages(message: Any) -> Iterator[Any]:
    """Yield the protobuf `message` and all nested messages."""
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _iterate_messages(inner)


def read_onnx(path: PathLike) -> Any:
    """Return a `ModelProto` of at most 1 GiB. One that could make the runtime open another file is rejected."""
    content = File.of(path).read(_MAX_FILE_BYTES)
    import_extra(path)
    import onnx
    from google.protobuf.message import DecodeError

    with prefix_errors(path, DecodeError, cause="is damaged, or is no ONNX file"):
        model = onnx.load_model_from_string(content)
        for message in _iterate_messages(model):
            if isinstance(message, onnx.TensorProto) and (message.external_data or message.data_location):
                raise RgbwError("keeps tensors in other files, which are never read; an export is one file")
            domain = str(message.domain) if isinstance(message, onnx.NodeProto) else ""
            if domain not in _STANDARD_DOMAINS and not domain.startswith(_TORCH_FUNCTIONS):
                raise RgbwError(f"uses operators of {domain}, and only standard ONNX operators are run")
    return model


def start_session(model: Any, thread_count: int) -> Any:
    """Return an `InferenceSession` on the CPU for a `ModelProto`."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count, _FATAL_ONLY
    options.add_session_config_entry("session.load_model_format", "ONNX")
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs the cores have other work
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"], enable_fallback=False
    )
