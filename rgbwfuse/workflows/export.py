"""Export a network to ONNX, and check it in ONNX Runtime."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import torch

from rgbwfuse.datasets.sensor_resolution import SensorLike, resolve_sensor
from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.inference.loading import load_fuser, resolve_fuser
from rgbwfuse.inference.protocol import BaseFuser
from rgbwfuse.onnx.calibration_data import collect_calibration_samples
from rgbwfuse.onnx.graph import ExportWrapper, trace_graph
from rgbwfuse.onnx.metadata import INT8_PRECISIONS, METADATA_KEY, ExportMetadata, Precision
from rgbwfuse.onnx.runtime import MAX_FIXED_PIXELS, get_normalized_grain
from rgbwfuse.onnx.session import SUFFIX, import_extra
from rgbwfuse.onnx.verification import verify_graph
from rgbwfuse.runtime.device import CPU, disable_inference_mode, use_full_precision
from rgbwfuse.sensor.levels import check_size
from rgbwfuse.sensor.sensor import Sensor, get_task_name
from rgbwfuse.storage.atomic_write import open_output_file
from rgbwfuse.storage.files import PathLike
from rgbwfuse.storage.inputs import track_inputs

_DEFAULT_SIZE = (256, 256)


def _check_options(out: PathLike, precision: str, data: Sequence[PathLike]) -> None:
    if Path(out).suffix.lower() != SUFFIX:
        raise RgbwError(f"{out}: an export is an ONNX file, so `out` must end in {SUFFIX}")
    if precision not in get_args(Precision):
        raise RgbwError(f"`precision` is one of {', '.join(get_args(Precision))}, not {precision!r}")
    if data and precision not in INT8_PRECISIONS:
        raise RgbwError("`data` calibrates int8, so it needs `precision=int8`")


def _check_size(height: int, width: int, multiple: int) -> None:
    with prefix_errors("`size`"):
        check_size(height, width)
        if min(height, width) < multiple or height * width > MAX_FIXED_PIXELS:
            raise RgbwError(f"width and height must be at least {multiple}, and pixels at most {MAX_FIXED_PIXELS:,}")


def _build_metadata(
    fuser: BaseFuser, sensor: Sensor, wrapper: ExportWrapper, precision: Precision, core: bool
) -> ExportMetadata:
    model = wrapper.model
    return ExportMetadata(
        task=get_task_name(model.grid),
        cell=str(model.grid.cell),
        inputs=tuple(wrapper.core_inputs if core else wrapper.inputs),
        precision=precision,
        core_only=core,
        multiple=model.multiple,
        halo=model.spec.halo,
        tile=model.spec.tile,
        grain=get_normalized_grain(sensor) if model.spec.takes_grain and not core else None,
        sees_white=not wrapper.core_inputs or model.network.config.white,  # type: ignore[union-attr,arg-type]
        **fuser.measure_cost(sensor)._asdict(),
    )


@track_inputs()
def export(
    model: PathLike,
    out: PathLike,
    *,
    weights: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    size: tuple[int, int] | None = None,
    sensor: SensorLike = None,
    precision: Precision = "float32",
    core: bool = False,
    data: PathLike | Sequence[PathLike] = (),
    force: bool = False,
) -> float:
    """Write a network as ONNX, which `fuse` then takes as a method. This needs the extra `rgbwfuse[export]`.

    Args:
        model: "lite", "live", a checkpoint or run directory, or a network's name or class with `weights`.
        out: The `.onnx` file to write.
        weights: The checkpoint of a network that is given by name.
        settings: The network's arguments by dotted key, as for `load_fuser`.
        size: Width and height. Without it `lite` and `live` take any size, and other networks are fixed at 256x256.
        sensor: Selects the task of the shipped weights, and gives the residual noise (`grain`) to a network that
            takes it. By default the challenge's.
        precision: "float32", "float16", "int8" or "int8-symmetric" (for TensorRT), for the backbone of `lite` or
            `live`. The rest stays float32.
        core: Write only that backbone.
        data: Datasets, photographs or camera raws to calibrate int8 on. By default frames are simulated.
        force: Replace `out`.

    Returns:
        The largest difference between ONNX Runtime and torch on a noisy frame, in 10-bit DN.

    Example:
        >>> export("lite", "lite.onnx") < 0.25
        True
    """
    sources = [data] if isinstance(data, str | os.PathLike) else list(data)
    _check_options(out, precision, sources)
    import_extra("export", "onnxscript")
    from rgbwfuse.onnx.backbone import convert_to_float16, extract_backbone, replace_backbone
    from rgbwfuse.onnx.quantize import quantize_int8

    fuser = load_fuser(model, weights, "cpu", settings=settings)
    sensor = resolve_sensor(sensor, fuser.default_sensor)
    fuser = resolve_fuser(fuser, sensor)
    width, height = size or _DEFAULT_SIZE
    with disable_inference_mode(), torch.enable_grad(), use_full_precision(CPU):
        with prefix_errors(model):
            wrapper = ExportWrapper(fuser.get_exportable_model(sensor), sensor)
        if (core or precision != "float32") and not wrapper.core_inputs:
            raise RgbwError(f"{model}: only lite and live have a core, which `core` and `precision` need")
        _check_size(height, width, wrapper.model.multiple)
        with torch.no_grad():  # the exporter would report a mismatch of the network's inputs as its own failure
            wrapper(wrapper.make_sample_inputs(height, width))
        samples = collect_calibration_samples(wrapper, sensor, sources) if precision in INT8_PRECISIONS else []
        with open_output_file(out, force) as staging_path:
            is_dynamic = bool(wrapper.core_inputs) and size is None
            with prefix_errors(model, torch.onnx.OnnxExporterError, cause="cannot be exported"):
                output_graph = graph = trace_graph(wrapper, None if is_dynamic else (height, width))
            if core or precision != "float32":
                backbone = extract_backbone(graph, wrapper.core_inputs, is_dynamic)
                if samples:
                    backbone = quantize_int8(backbone, samples, symmetric=precision == "int8-symmetric")
                elif precision == "float16":
                    backbone = convert_to_float16(backbone)
                graph = replace_backbone(graph, backbone)
                output_graph = backbone if core else graph
            with prefix_errors(model):
                difference = verify_graph(graph, wrapper, height, width, precision)
            metadata = _build_metadata(fuser, sensor, wrapper, precision, core)
            output_graph.metadata_props.add(key=METADATA_KEY, value=metadata.model_dump_json())
            staging_path.write_bytes(output_graph.SerializeToString())
    return difference
