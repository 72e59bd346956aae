import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rgbwfuse.inference.alignment import align_state, warp_integer
from rgbwfuse.networks.layers.stabilized import StabilizedFrame, compute_block_means
from rgbwfuse.networks.live import RecurrentState


@given(st.integers(-9, 9), st.integers(-9, 9))
def test_a_state_moves_by_whole_cells_and_what_enters_has_no_history(dx, dy):
    mean = torch.arange(8 * 12 * 16.0).view(1, 8, 12, 16)
    state = warp_integer(RecurrentState(mean, torch.ones(1, 1, 3, 4)), np.broadcast_to([dx, dy], (3, 4, 2)))
    for row, column in np.ndindex(3, 4):
        top, left = 4 * row + dy, 4 * column + dx
        assert state.frames[0, 0, row, column] == (inside := 0 <= top <= 8 and 0 <= left <= 12)
        block = state.mean[..., 4 * row : 4 * row + 4, 4 * column : 4 * column + 4]
        assert not inside or torch.equal(block, mean[..., top : top + 4, left : left + 4])


@pytest.mark.parametrize("shift", [(0, 0), (1, 0), (0.5, -1), (-7, 4.5)])
def test_a_state_is_aligned_to_a_fraction_of_a_pixel(shift):
    def make_stabilized_frame(dx, dy):
        y, x = np.mgrid[:128, :160].astype(np.float32)
        waves = np.random.default_rng(0).normal(0, (0.3, 0.3, 9), (60, 3)).tolist()
        white = 60 + sum(2 * np.sin(a * (x + dx) + b * (y + dy) + phase) for a, b, phase in waves)
        level = torch.pixel_unshuffle(torch.from_numpy(np.array([[white / 2, white]], np.float32)), 2)
        return StabilizedFrame(level, compute_block_means(level), None)

    current, past = make_stabilized_frame(*shift), make_stabilized_frame(0, 0)
    error = align_state(current, RecurrentState(past.level, torch.ones(1, 1, 16, 20))).mean - current.level
    assert error[..., 8:-8, 8:-8].std() <= 0.4 * (make_stabilized_frame(1, 0).level - past.level).std()
