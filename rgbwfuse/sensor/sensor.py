"""`Sensor`: everything needed to interpret the raw values of a frame."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Literal

from rgbwfuse.arrays import Array
from rgbwfuse.errors import RgbwError
from rgbwfuse.sensor.black import BlackLevel, add_tiles, select_black_levels_at, sort_black_levels
from rgbwfuse.sensor.cfa import Cell
from rgbwfuse.sensor.layout import CfaLayout, LayoutTransform
from rgbwfuse.sensor.levels import RawLevels
from rgbwfuse.sensor.noise import NO_NOISE, PIXELS_PER_BIN, NoiseModel, NoiseProfile
from rgbwfuse.sensor.packing import DumpFormat
from rgbwfuse.sensor.pattern import BAYER_SITES, BayerPattern

Mode = Literal["binned", "full"]
Plane = Literal["mosaic", "bayer", "white"]
Pixel = tuple[int, int]  # x, y
# The layout in which networks are trained to remosaic Kodak's RGBW pattern and its shifts and reflections.
RGBW_LAYOUT = CfaLayout(Cell.parse("WGWB/GWBW/WRWG/RWGW"), BayerPattern.GBRG)
QUAD_LAYOUT = CfaLayout(Cell.parse("GGBB/GGBB/RRGG/RRGG"), BayerPattern.GBRG)
FUSION_LAYOUT = CfaLayout.from_bayer_pattern(BayerPattern.GBRG)
_TASK_LAYOUTS = {"fusion": FUSION_LAYOUT, "rgbw-remosaic": RGBW_LAYOUT, "quad-remosaic": QUAD_LAYOUT}


@dataclass(frozen=True, init=False)
class Sensor:
    """A sensor in one of its modes. `read_sensor` gives the presets and reads `sensor.toml`.

    Args:
        cell: The CFA pattern, as rows from the top left. "RG/GB" describes a Bayer frame alone.
        black: The black level in DN.
        white: The white level in DN.
        mode: "binned" gives a result of half the mosaic's size; "full" one of the same size (remosaic).
        pattern: The result's Bayer pattern. It follows from `cell`, but in full mode it may be chosen.
        grain: The residual noise of one sensor pixel at 0 dB, which methods preserve.
        noise: The noise to remove, by gain. Without it methods estimate the noise from each frame.
        stuck: The (x, y) of defective pixels in the "mosaic", or in the binned "bayer" and "white" frames.
        dump: The layout of files that have no header.
        black_levels: Black levels by channel, position or gain. For raw frames they replace `black`.
        skip_cfa_check: Do not compare pixel statistics with the CFA pattern. It is not stored in a sensor file.

    Example:
        >>> sensor = Sensor("WBWG/BWGW/WGWR/GWRW", black=256, white=4095)
        >>> str(sensor.pattern), sensor.task
        ('BGGR', 'fusion')
    """

    cell: Cell
    black: float
    white: int
    mode: Mode
    pattern: BayerPattern
    grain: NoiseModel
    noise: NoiseProfile | None
    stuck: tuple[tuple[Plane, tuple[Pixel, ...]], ...]
    dump: DumpFormat | None
    black_levels: tuple[BlackLevel, ...]
    skip_cfa_check: bool = field(default=False, compare=False)

    def __init__(
        self,
        cell: Cell | str,
        black: float,
        white: int,
        mode: Mode = "binned",
        pattern: BayerPattern | str | None = None,
        grain: NoiseModel = NO_NOISE,
        noise: NoiseProfile | None = None,
        stuck: Mapping[Plane, Sequence[Pixel]] | Sequence[tuple[Plane, Sequence[Pixel]]] = (),
        dump: DumpFormat | None = None,
        black_levels: Sequence[BlackLevel] = (),
        skip_cfa_check: bool = False,
    ) -> None:
        cell, levels = Cell.parse(cell), RawLevels(black, white)
        if mode not in ("binned", "full"):
            raise RgbwError(f"the mode is 'binned' or 'full', not {mode!r}")
        defects = tuple((plane, tuple((int(x), int(y)) for x, y in pixels)) for plane, pixels in dict(stuck).items())
        vars(self).update(
            cell=cell,
            black=levels.black,
            white=levels.white,
            mode=mode,
            pattern=(_resolve_binned_pattern if mode == "binned" else _resolve_full_pattern)(cell, pattern),
            grain=grain.in_codes_of(levels),
            noise=noise,
            stuck=tuple(entry for entry in defects if entry[1]),
            dump=dump,
            black_levels=sort_black_levels(black_levels, cell, levels.white),
            skip_cfa_check=skip_cfa_check,
        )

    def __str__(self) -> str:
        by_channel = ["channel"] if any(not level.is_uniform for level in self.black_levels) else []
        factors = " and ".join([*by_channel, "gain"] if self.has_black_by_gain else by_channel)
        black = f"{self.black:g} (varies by {factors})" if factors else f"{self.black:g}"
        return f"cell {self.cell}, {self.mode} to {self.pattern}, black {black}, white {self.white}"

    @property
    def levels(self) -> RawLevels:
        return RawLevels(self.black, self.white)

    @property
    def binned(self) -> bool:
        return self.mode == "binned"

    @property
    def grid(self) -> CfaLayout:
        """The CFA layout of a method's input and output."""
        return CfaLayout.from_bayer_pattern(self.pattern) if self.binned else CfaLayout(self.cell, self.pattern)

    @property
    def network_grid(self) -> CfaLayout:
        """The CFA layout in which a network is trained for this sensor's task. Its output is always GBRG."""
        layouts = [grid for grid in _TASK_LAYOUTS.values() if self.grid.find_transforms_to(grid)]
        to_gbrg = CfaLayout.from_bayer_pattern(self.pattern).find_transforms_to(FUSION_LAYOUT)[0]
        return layouts[0] if layouts else self.grid.apply_transform(to_gbrg.dihedral, to_gbrg.shift)

    @property
    def task(self) -> str:
        """One of "fusion", "rgbw-remosaic" and "quad-remosaic", or a description of another remosaic task."""
        return get_task_name(self.grid)

    @property
    def frame_grain(self) -> NoiseModel:
        """The residual noise (`grain`) of a frame in this mode, in its DN."""
        return self.grain.times(1 / PIXELS_PER_BIN) if self.binned else self.grain

    @property
    def has_black_by_gain(self) -> bool:
        """Whether a frame's gain is needed to determine its black level."""
        return len(self.black_levels) > 1

    def get_output_sensor(self, gain: float | None = None) -> Sensor:
        """Return the sensor of a frame that was fused at `gain` in dB. All of its pixels have one black level."""
        if not self.black_levels:
            return self
        black = sum(weight * level.reference for weight, level in select_black_levels_at(self.black_levels, gain))
        grain = replace(self.grain, levels=None)  # its size in DN does not depend on the black level
        return replace(self, black=black, grain=grain, black_levels=())

    def compute_black_offsets(self, gain: float | None = None) -> list[Array]:
        """Return for each plane a repeating tile: its black level at `gain` minus that of `get_output_sensor`."""
        weighted_tiles = [
            [weight * tile for tile in level.compute_offsets(self.cell, self.binned)]
            for weight, level in select_black_levels_at(self.black_levels or [BlackLevel(self.black)], gain)
        ]
        return [add_tiles(tiles) for tiles in zip(*weighted_tiles, strict=True)]

    def routes_to(self, grid: CfaLayout) -> list[LayoutTransform]:
        """Return the transforms that map this sensor's frames to the layout `grid`, the best first.

        Binning blurs white along one diagonal and color along the other. Training has white on the main diagonal.
        """

        def is_white_off_diagonal(transform: LayoutTransform) -> bool:
            cell = self.cell.moved(transform.dihedral)
            return self.binned and cell.binning is not None and cell.shifted(*cell.binning.offset).rows[0][1] == "W"

        return sorted(self.grid.find_transforms_to(grid), key=is_white_off_diagonal)

    def with_pattern(self, pattern: BayerPattern | str) -> Sensor:
        """Return the sensor whose output has `pattern`. In binned mode this shifts the CFA pattern."""
        pattern = BayerPattern(pattern)
        if not self.binned:
            return replace(self, pattern=pattern)
        rows, columns = (lines * self.cell.side // 2 for lines in self.pattern.offset_to(pattern))
        return replace(self, cell=self.cell.shifted(rows, columns), pattern=pattern)

    def in_mode(self, mode: Mode) -> Sensor:
        """Return this sensor in `mode`."""
        return self if mode == self.mode else self.with_cell(self.cell, mode)

    def with_cell(self, cell: Cell | str, mode: Mode) -> Sensor:
        """Return a sensor with the same levels and noise, the CFA pattern `cell`, and `mode`."""
        return replace(self, cell=cell, mode=mode, pattern=None)  # type: ignore[arg-type]

    def with_levels(self, levels: RawLevels) -> Sensor:
        """Return the sensor with other `levels`. Grain and noise keep their size relative to white.

        A different black level also replaces `black_levels`.
        """
        black_levels = self.black_levels if levels.black == self.black else ()
        return replace(self, black=levels.black, white=levels.white, black_levels=black_levels)

    def on_grid(self, grid: CfaLayout) -> Sensor:
        """Return a sensor with the same levels, grain and noise in the layout `grid`, without defective pixels."""
        cell, mode = (RGBW_LAYOUT.cell, "binned") if grid.cell.is_bayer else (grid.cell, "full")
        return replace(self, cell=cell, mode=mode, pattern=grid.pattern, stuck=(), dump=None, black_levels=())  # type: ignore[arg-type]


def get_task_name(grid: CfaLayout) -> str:
    names = (name for name, layout in _TASK_LAYOUTS.items() if grid.find_transforms_to(layout))
    return next(names, f"the remosaic of {grid.cell} to {grid.pattern}")


def _resolve_binned_pattern(cell: Cell, requested: BayerPattern | str | None) -> BayerPattern:
    if cell.binning is None:
        raise RgbwError(f'the cell {cell} cannot be binned to a Bayer frame; it needs mode = "full"')
    if not (cell.has_white or cell.is_bayer):
        raise RgbwError(f'the cell {cell} has no white pixels to fuse with; it needs mode = "full"')
    if requested is not None and BayerPattern(requested) != cell.binning.pattern:
        raise RgbwError(f"the cell {cell} bins to {cell.binning.pattern}, not {requested}")
    return cell.binning.pattern


def _resolve_full_pattern(cell: Cell, requested: BayerPattern | str | None) -> BayerPattern:
    """Return `requested`, else the binned pattern, unless only another one maps `cell` to `_TASK_LAYOUTS`."""
    if cell.is_bayer:
        raise RgbwError(f'the cell {cell} is Bayer already, so it has no mode = "full"')
    if requested is not None:
        return BayerPattern(requested)
    default = cell.binning.pattern if cell.binning else BayerPattern.RGGB
    candidates = [default.shifted(*offset) for offset in BAYER_SITES]
    for layout in _TASK_LAYOUTS.values():
        transforms = {other: CfaLayout(cell, other).find_transforms_to(layout) for other in candidates}
        if transforms[default]:
            return default
        if supported := [other for other in transforms if transforms[other]]:
            return min(supported, key=lambda other: sum(astuple(transforms[other][0].dihedral)))  # fewest flips
    return default
