"""The transforms of Winograd's convolution (Lavin and Gray 2016), in one dimension.

F(tile, kernel_size) computes `tile` outputs from `input_size` = tile + kernel_size - 1 inputs, with one multiplication
per input. In the paper's notation the outputs are A' [(G w) * (B' x)]. A and G evaluate a polynomial at `input_size`
points: 0, pairs of p and -p, and infinity.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

from rgbwfuse.arrays import ceil_div
from rgbwfuse.kernels.jit import Value

Transform = Callable[[Sequence[Value]], list[Value]]


def _sum_weighted(terms: Iterable[tuple[Value, float]]) -> Value:
    return reduce(operator.add, (value if weight == 1 else value * weight for value, weight in terms))


def _apply_butterflies(pairs: Iterable[tuple[Value, Value]]) -> list[Value]:
    return [value for even, odd in pairs for value in (even + odd, even - odd)]


def _transform_six_inputs(d: Sequence[Value]) -> list[Value]:
    even, odd = d[4] - d[2], d[3] - d[1]
    pairs = (d[4] - d[2] * 4, d[3] - d[1] * 4), (even, odd * 2)
    return [(d[0] - d[2]) * 4 + even, *_apply_butterflies(pairs), d[5] - d[3] - odd * 4]


def _transform_eight_inputs(d: Sequence[Value]) -> list[Value]:
    pairs = (
        (d[2] + d[6] - d[4] * 4.25, d[1] + d[5] - d[3] * 4.25),
        (d[6] + d[2] * 0.25 - d[4] * 1.25, (d[5] + d[1] * 0.25 - d[3] * 1.25) * 2),
        (d[6] + d[2] * 4 - d[4] * 5, (d[5] + d[1] * 4 - d[3] * 5) * 0.5),
    )
    return [d[0] - d[6] + (d[4] - d[2]) * 5.25, *_apply_butterflies(pairs), d[7] - d[1] + (d[3] - d[5]) * 5.25]


@dataclass(frozen=True)
class Scheme:
    tile: int
    kernel_size: int
    points: tuple[float, ...]  # the positive one of each pair; the first is 1
    scales: tuple[float, ...]  # G's factor for each row, which suits the form of B'
    transform_input: Transform  # B'

    @property
    def input_size(self) -> int:
        return self.tile + self.kernel_size - 1

    @property
    def position_count(self) -> int:
        return self.input_size**2

    def count_tiles(self, height: int, width: int) -> int:
        return ceil_div(height, self.tile) * ceil_div(width, self.tile)

    def evaluate(self, coefficients: Sequence[Value]) -> list[Value]:
        """Return A times `coefficients`: the polynomial's value at each point."""

        def sum_terms(point: float, parity: int) -> Value:
            return _sum_weighted((coefficients[power], point**power) for power in range(parity, len(coefficients), 2))

        pairs = [(sum_terms(point, 0), sum_terms(point, 1)) for point in self.points]
        return [coefficients[0], *_apply_butterflies(pairs), coefficients[-1]]

    def _evaluate_transposed(self, values: Sequence[Value], count: int) -> list[Value]:
        """Return the first `count` rows of the transpose of `evaluate`, applied to `values`."""
        folded = _apply_butterflies(zip(values[1:-1:2], values[2:-1:2], strict=True))
        sums = [
            _sum_weighted(zip(folded[power % 2 :: 2], [point**power for point in self.points], strict=True))
            for power in range(count)
        ]
        return [sums[0] + values[0], *sums[1:-1], sums[-1] + values[-1]]

    def _scale(self, values: Sequence[Value]) -> list[Value]:
        return [value * scale for value, scale in zip(values, self.scales, strict=True)]

    def transform_output(self, values: Sequence[Value]) -> list[Value]:
        """Return A' times `values`."""
        return self._evaluate_transposed(values, self.tile)

    def transform_filter(self, weights: Sequence[Value]) -> list[Value]:
        """Return G times `weights`."""
        return self._scale(self.evaluate(weights))

    def transform_filter_gradient(self, values: Sequence[Value]) -> list[Value]:
        """Return G' times `values`."""
        return self._evaluate_transposed(self._scale(values), self.kernel_size)


_SIX_POINTS = (1, 2), (1 / 4, -1 / 6, -1 / 6, 1 / 24, 1 / 24, 1), _transform_six_inputs
_EIGHT_POINTS = (1, 2, 1 / 2), (1, -2 / 9, -2 / 9, 1 / 90, 1 / 90, 32 / 45, 32 / 45, 1), _transform_eight_inputs
SMALL_3X3 = Scheme(4, 3, *_SIX_POINTS)  # 2.25 multiplications per output instead of 9
LARGE_3X3 = Scheme(6, 3, *_EIGHT_POINTS)  # 1.78 instead of 9, but with more padding at the edges
LARGE_5X5 = Scheme(4, 5, *_EIGHT_POINTS)  # 4 instead of 25


def apply_separable(transform: Transform, grid: Sequence[Value]) -> list[Value]:
    """Return the row-major square `grid` with `transform` applied to its columns, then to its rows."""
    size = round(len(grid) ** 0.5)
    columns = [transform(grid[column::size]) for column in range(size)]
    return [value for row in zip(*columns, strict=True) for value in transform(row)]
