"""The statistical CFA checks reject only certain mistakes, and `skip_cfa_check` disables them."""

import numpy as np
import pytest

import rgbwfuse
from rgbwfuse import RgbwError, Stream
from tests.estimation.crops import CROP_NUMBERS, NOISE, add_crosstalk, append_band, read_crop, read_mosaic, scale_signal
from tests.support import make_sensor, run_cli, run_cli_expecting_error


def check_planes(*planes, **options):
    """Run the checks of `fuse` with a method that returns its first plane."""
    return rgbwfuse.fuse(*planes, method=lambda frame: frame.planes[0], **options)


def is_rejected(*planes, **options):
    try:
        check_planes(*planes, **options)
    except RgbwError:
        return True
    return False


def make_pair(bayer_tile=((200, 90), (130, 200)), white_signal=380):
    rng, tiles = np.random.default_rng(0), (bayer_tile, np.full((2, 2), white_signal))
    return [NOISE.at(24).sample(64.0 + np.tile(tile, (32, 32)), rng) for tile in tiles]


def apply_checkerboard(plane, square_size, dark_factor):
    rows, columns = np.indices(plane.shape) // square_size
    return scale_signal(plane, np.where((rows + columns) % 2, dark_factor, 1))


@pytest.mark.parametrize("fraction", [0.02, 0.05, -0.05])
def test_white_crosstalk_is_accepted(shared, fraction):
    assert [number for number in CROP_NUMBERS if is_rejected(*add_crosstalk(read_crop(number)[0], fraction))] == []


def test_a_dim_or_shifted_white_frame_is_accepted(shared):
    for number in CROP_NUMBERS:
        bayer, white = add_crosstalk(read_crop(number)[0], 0.04)
        assert not is_rejected(bayer, scale_signal(white, 0.25))
        assert not is_rejected(bayer, np.roll(white, 1, axis=1))


@pytest.mark.parametrize("dark_factor", [0.05, 0.5])
@pytest.mark.parametrize("square_size", [1, 2, 4])
def test_a_checkerboard_aligned_with_the_cfa_is_accepted(shared, square_size, dark_factor):
    for number in CROP_NUMBERS:
        assert not is_rejected(*(apply_checkerboard(plane, square_size, dark_factor) for plane in read_crop(number)[0]))
        mosaic = apply_checkerboard(read_mosaic(number).mosaic, square_size, dark_factor)
        assert not is_rejected(mosaic, sensor="rgbw-remosaic")


@pytest.mark.parametrize("row_count", [14, 16])
@pytest.mark.parametrize("mean", [100, 200, 1000])
def test_a_horizontal_edge_is_not_a_wrong_pattern(shared, row_count, mean):
    for number in CROP_NUMBERS:
        bayer, white = append_band(read_crop(number)[0], row_count, mean)
        assert not is_rejected(bayer, white)
        assert not is_rejected(bayer, np.zeros_like(bayer))


def test_a_green_imbalance_in_a_gray_scene_is_accepted():
    assert not is_rejected(*make_pair(((400, 250), (250, 412)), 800))


def test_a_magenta_scene_is_accepted():
    assert not is_rejected(*make_pair(((80, 300), (300, 80))))


@pytest.mark.parametrize(
    ("pattern", "tile", "candidates"),
    [("GBRG", ((130, 200), (200, 90)), "RGGB or BGGR"), ("RGGB", ((200, 90), (130, 200)), "GBRG or GRBG")],
)
def test_a_wrong_bayer_pattern_is_named(pattern, tile, candidates):
    with pytest.raises(RgbwError, match=f"pattern is not {pattern}.*{candidates}"):
        check_planes(*make_pair(tile), sensor=make_sensor(pattern))


def test_most_real_crops_shifted_to_rggb_are_rejected(shared):
    shifted_pairs = [[plane[1:-1] for plane in read_crop(number)[0]] for number in CROP_NUMBERS]
    assert sum(is_rejected(*pair) for pair in shifted_pairs) >= 25, "all but those with equal means of red and blue"
    assert not any(is_rejected(*pair, sensor=make_sensor("RGGB")) for pair in shifted_pairs)


def test_the_white_frame_given_twice_is_named():
    _, white = make_pair()
    with pytest.raises(RgbwError, match="identical"):
        check_planes(white, white.copy())


def test_a_second_bayer_frame_is_not_a_white_frame():
    bayer, _ = make_pair()
    with pytest.raises(RgbwError, match="not a white frame"):
        check_planes(bayer, scale_signal(bayer, 2))


def test_swapped_planes_are_rejected_after_a_reset(shared):
    (bayer, white), _ = read_crop(69)
    stream = Stream()
    stream.fuse(bayer, white)
    stream.reset()
    with pytest.raises(RgbwError, match="swapped"):
        stream.fuse(white, bayer)


def test_swapped_planes_are_rejected_after_a_change_of_size():
    (bayer, white), stream = make_pair(), Stream()
    stream.fuse(bayer, white)
    with pytest.raises(RgbwError, match="swapped"):
        stream.fuse(white[:32], bayer[:32])


def test_the_parameter_disables_the_checks():
    bayer, white = make_pair()
    np.testing.assert_array_equal(check_planes(white, bayer, skip_cfa_check=True), white)
    stream = Stream(lambda frame: frame.bayer, skip_cfa_check=True)
    np.testing.assert_array_equal(stream.fuse(white, bayer), white)


def test_the_error_names_the_option_that_disables_the_checks(tmp_path):
    paths = [tmp_path / "first.bin", tmp_path / "second.bin"]
    for path, plane in zip(paths, reversed(make_pair()), strict=True):
        rgbwfuse.write_bin(path, plane)
    arguments = ["fuse", *paths, "--out", tmp_path / "fused.bin", "--method", "classical"]
    assert "--skip-cfa-check" in run_cli_expecting_error(*arguments)
    run_cli(*arguments, "--skip-cfa-check")
    assert rgbwfuse.read_bin(tmp_path / "fused.bin").shape == (64, 64)
