"""2x2 binning: the mean of the color pixels of each block and, if it has any, the mean of its white pixels."""

from rgbwfuse.arrays import Array, ArrayOrTensor, copy_as_float32
from rgbwfuse.errors import RgbwError
from rgbwfuse.sensor.cfa import WHITE, Cell
from rgbwfuse.sensor.layout import pad_mosaic
from rgbwfuse.sensor.pattern import BAYER_SITES


def split_block_sites(mosaic: Array, cell: Cell) -> list[list[Array]]:
    """Return the color pixels of the 2x2 blocks and then their white pixels, each as a list of half-size planes.

    If the blocks start at the second row or column, the last one is completed from the previous CFA tile.
    """
    height, width = mosaic.shape[:2]
    if cell.binning is None or cell.is_bayer:
        raise RgbwError(f"the cell {cell} cannot be binned to a Bayer frame")
    if height % cell.side or width % cell.side:
        raise RgbwError(
            f"a mosaic's width and height must be multiples of {cell.side} to bin it, not {width}x{height}; "
            "to leave out embedded rows or other margins, give `active_area=X,Y,W,H`"
        )
    top, left = cell.binning.offset
    aligned = pad_mosaic(mosaic, (0, top), (0, left), cell.side)[top:, left:]
    is_white = cell.shifted(top, left).colours == WHITE
    groups = ([aligned[y::2, x::2] for y, x in BAYER_SITES if is_white[y, x] == white] for white in (False, True))
    return [group for group in groups if group]


def bin_values(mosaic: ArrayOrTensor, cell: Cell) -> list[ArrayOrTensor]:
    """Return the (H, W) float32 Bayer frame of a (2H, 2W) `mosaic` and, if it has white pixels, the white frame."""
    means = []
    for first, *others in split_block_sites(mosaic, cell):
        total = copy_as_float32(first)
        for other in others:
            total += other
        total /= 1 + len(others)
        means.append(total)
    return means
