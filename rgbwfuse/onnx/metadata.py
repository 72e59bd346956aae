"""The metadata of an ONNX export, and the names of its tensors."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field

from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.networks.checkpoint import CfaText
from rgbwfuse.networks.network import MAX_MULTIPLE
from rgbwfuse.sensor.cfa import Cell
from rgbwfuse.sensor.layout import CfaLayout
from rgbwfuse.sensor.sensor import FUSION_LAYOUT
from rgbwfuse.storage.config import ConfigModel

METADATA_KEY = "rgbwfuse"
NOISE, FUSED = "noise", "fused"
STATE, NEXT_STATE = ("past_mean", "past_frames"), ("next_mean", "next_frames")
Precision = Literal["float32", "float16", "int8", "int8-symmetric"]
INT8_PRECISIONS = ("int8", "int8-symmetric")
_Variance = Annotated[float, Field(ge=0)]
_Count = Annotated[int, Field(ge=0)]
_NOT_AN_EXPORT = "was not written by `rgbwfuse export`"


class ExportMetadata(ConfigModel):
    """`cell` is the input's CFA pattern, and `grain` the built-in shot and read variance, for values in 0..1.

    `multiple`, `halo` and `tile` are as in `NetworkSpec`. The defaults are those of files without metadata.
    """

    format: Annotated[int, Field(ge=1)] = 1
    task: str = "fusion"
    cell: CfaText = str(FUSION_LAYOUT.cell)
    inputs: tuple[str, ...]
    precision: Precision = "float32"
    core_only: bool = False
    multiple: Annotated[int, Field(ge=1, le=MAX_MULTIPLE)] = 16
    halo: _Count = 96
    tile: Annotated[int, Field(ge=1)] = 1216
    grain: tuple[_Variance, _Variance] | None = None
    sees_white: bool = True
    parameters: _Count | None = None
    multiply_adds: _Count | None = None

    @property
    def grid(self) -> CfaLayout:
        return CfaLayout(Cell.parse(self.cell), FUSION_LAYOUT.pattern)

    @property
    def takes_state(self) -> bool:
        return STATE[0] in self.inputs


def read_export_metadata(model: Any) -> ExportMetadata:
    """Return the metadata of a `ModelProto` that fuses frames. A file without any is for fusion."""
    inputs, outputs = (tuple(value.name for value in values) for values in (model.graph.input, model.graph.output))
    text = next((entry.value for entry in model.metadata_props if entry.key == METADATA_KEY), None)
    with prefix_errors("its metadata", ValueError, RecursionError, cause="is not valid JSON"):
        metadata = ExportMetadata.parse({"inputs": inputs} if text is None else json.loads(text))
    if metadata.core_only:
        raise RgbwError("holds only a network's core, which cannot fuse a frame; export it without `core`")
    planes = ("bayer", "white") if metadata.grid.cell.is_bayer else ("mosaic",)
    signatures: list[tuple[tuple[str, ...], ...]] = [(planes, (FUSED,)), ((*planes, NOISE), (FUSED,))]
    if metadata.grain:
        signatures.append(((*planes, NOISE, *STATE), (FUSED, *NEXT_STATE)))
    if inputs != metadata.inputs or (inputs, outputs) not in signatures:
        raise RgbwError(f"{_NOT_AN_EXPORT}: it takes {list(inputs)} and gives {list(outputs)}")
    return metadata


def get_fixed_size(model: Any) -> tuple[int, int] | None:
    """Return the height and width that a `ModelProto` takes, or None for any."""
    shape = [dimension.dim_value for dimension in model.graph.input[0].type.tensor_type.shape.dim]
    if len(shape) != 4:
        raise RgbwError(f"{_NOT_AN_EXPORT}: its frames do not have four axes")
    return (shape[2], shape[3]) if min(shape[2:]) > 0 else None
