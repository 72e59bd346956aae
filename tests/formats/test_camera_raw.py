"""Color, exposure, gain maps, highlight clipping and CFA patterns of camera raws."""

import logging
import struct

import numpy as np
import pytest

import rgbwfuse
from rgbwfuse import RawLevels, RgbwError, read_raw
from rgbwfuse.progress import log
from tests.formats.dng_builder import (
    BAYER,
    NEUTRAL,
    QUAD,
    make_gain_map,
    make_opcode_list,
    make_rationals,
    tile_colors,
    write_test_dng,
)
from tests.support import make_sensor

BLACK, WHITE, SIZE = 256, 4095, 96
SHAPE = (SIZE, SIZE)
UINT16_LEVELS = RawLevels(0, 65535)


def make_gray_mosaic(level, cfa=BAYER, shape=SHAPE):
    return NEUTRAL[tile_colors(cfa, shape)] * level


def write_normalized_dng(path, normalized, cfa=BAYER, black=BLACK, **changed_tags):
    """Write a DNG of `normalized`, which is 1 at the white level. A tag given as None is omitted."""
    tags = {"BlackLevel": ("H", 1, BLACK), "WhiteLevel": ("H", 1, WHITE)} | changed_tags
    return write_test_dng(path, normalized * (WHITE - np.max(black)) + black, cfa, **tags)


def render_raw(raw):
    raw_values = UINT16_LEVELS.to_codes(raw.mosaic * raw.exposure)
    return rgbwfuse.render(
        raw_values, raw.profile, raw.pattern, make_sensor(black=0, white=65535), demosaic="bilinear"
    ).astype(int)


def test_a_missing_color_matrix_is_logged(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, log.name)
    control = read_raw(write_normalized_dng(tmp_path / "a.dng", make_gray_mosaic(0.2)))
    assert not caplog.messages and (control.cell, control.exposure) == (BAYER, 1)
    raw = read_raw(write_normalized_dng(tmp_path / "b.dng", make_gray_mosaic(0.2), ColorMatrix1=None))
    assert "b.dng: has no color matrix" in caplog.text and np.abs(render_raw(raw) - 122).max() <= 1


def test_baseline_exposure_is_not_applied_to_the_mosaic(tmp_path):
    stops = {"BaselineExposure": make_rationals([2.5]), "BaselineExposureOffset": make_rationals([0.5])}
    raw = read_raw(write_normalized_dng(tmp_path / "a.dng", make_gray_mosaic(0.025), **stops))
    assert raw.exposure == 8 and np.abs(render_raw(raw) - 122).max() <= 1


@pytest.mark.parametrize("orientation", [1, 6])
def test_gain_maps_apply_to_each_site_before_orientation(tmp_path, orientation):
    y, x = (np.mgrid[:SIZE, :SIZE] + 0.5) / SIZE
    normalized, maps = make_gray_mosaic(0.2), [struct.pack(">4I", 1, 0, 1, 4) + b"skip"]
    for strength, (row, column) in enumerate(np.ndindex(2, 2), 1):
        normalized[row::2, column::2] /= (1 + strength * x + y / 2)[row::2, column::2]
        maps.append(make_gain_map([[1, 1 + strength], [1.5, 1.5 + strength]], SHAPE, (row, column), 2))
    raw = read_raw(
        write_normalized_dng(
            tmp_path / "a.dng", normalized, OpcodeList2=make_opcode_list(*maps), Orientation=("H", 1, orientation)
        )
    )
    assert np.abs(render_raw(raw) - 122).max() <= 1


def test_a_gain_map_of_list_3_applies_per_color(tmp_path):
    gains = np.array([2, 1.5, 3])
    normalized, opcodes = (
        make_gray_mosaic(0.2) / gains[tile_colors(BAYER, SHAPE)],
        make_opcode_list(make_gain_map([[gains]], SHAPE, plane_count=3)),
    )
    assert (
        np.abs(
            render_raw(read_raw(write_normalized_dng(tmp_path / "a.dng", normalized, OpcodeList3=opcodes))) - 122
        ).max()
        <= 1
    )


@pytest.mark.parametrize(
    "opcode",
    [make_gain_map([[1, 2]], SHAPE)[:-3], make_gain_map([[np.nan]], SHAPE), make_gain_map([[1]], SHAPE, pitch=0)],
)
def test_a_damaged_gain_map_is_rejected(tmp_path, opcode):
    with pytest.raises(RgbwError, match=r"a\.dng: has damaged DNG tags"):
        read_raw(write_normalized_dng(tmp_path / "a.dng", make_gray_mosaic(0.2), OpcodeList2=make_opcode_list(opcode)))


@pytest.mark.parametrize("peak", [1.1, 3])
def test_highlights_that_clip_below_the_stated_white_are_white(tmp_path, peak):
    noise = np.random.default_rng(0).normal(0, 0.0005, (SIZE, SIZE))
    normalized = np.minimum(make_gray_mosaic(np.linspace(0.1, peak, SIZE)), 0.8) + noise
    normalized[0, 1] = 1  # a hot pixel
    assert render_raw(read_raw(write_normalized_dng(tmp_path / "a.dng", normalized)))[:, -6:].min() >= 253


@pytest.mark.parametrize("scene", ["white patch", "noisy pink patch", "pink ramp", "flat pink"])
def test_bright_regions_are_not_detected_as_clipped(tmp_path, scene):
    level = np.where(np.arange(SIZE) < 60, 0.2, 0.8) * np.ones((SIZE, 1))
    normalized = {
        "white patch": make_gray_mosaic(level),
        "noisy pink patch": level + np.random.default_rng(0).normal(0, 0.01, level.shape),
        "pink ramp": np.linspace(0.6, 0.8, SIZE**2).reshape(SIZE, SIZE),
        "flat pink": np.full_like(level, 0.8),
    }[scene]
    assert np.abs(read_raw(write_normalized_dng(tmp_path / "a.dng", normalized)).mosaic - normalized).max() < 2e-4


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("cfa", ["GR/BG", QUAD, "GGBB/GGBB/RRGG/RRGG", "RGGR/GBBG/GBBG/RGGR"])
def test_the_cfa_pattern_describes_the_upright_mosaic(tmp_path, cfa, orientation):
    path = write_normalized_dng(
        tmp_path / "a.dng", make_gray_mosaic(0.4, cfa, (50, 67)), cfa, Orientation=("H", 1, orientation)
    )
    raw, period = read_raw(path), cfa.count("/") + 1
    assert raw.cell.count("/") + 1 == period and not any(length % period for length in raw.mosaic.shape)
    assert (raw.mosaic.shape[0] > raw.mosaic.shape[1]) == (orientation > 4)
    assert np.abs(raw.mosaic - make_gray_mosaic(0.4, raw.cell, raw.mosaic.shape)).max() < 2e-4
    sampled = raw.mosaic[:: period // 2, :: period // 2]
    assert np.abs(sampled - raw.pattern.mosaic(np.tile(NEUTRAL * 0.4, (*sampled.shape, 1)))).max() < 2e-4


@pytest.mark.parametrize("margins", [(2, 4), (3, 1)])
def test_the_quad_pattern_and_black_levels_start_at_the_active_area(tmp_path, margins):
    black_levels = np.arange(200, 360, 10).reshape(4, 4)
    padding = [(margin, 0) for margin in margins]
    tags = {
        "ActiveArea": ("I", 4, (*margins, SIZE + margins[0], SIZE + margins[1])),
        "BlackLevelRepeatDim": ("H", 2, (4, 4)),
        "BlackLevel": ("H", 16, black_levels.ravel().tolist()),
    }
    black = np.pad(np.tile(black_levels, (SIZE // 4,) * 2), padding)
    raw = read_raw(
        write_normalized_dng(tmp_path / "a.dng", np.pad(make_gray_mosaic(0.4, QUAD), padding), QUAD, black, **tags)
    )
    assert np.abs(raw.mosaic - make_gray_mosaic(0.4, raw.cell, raw.mosaic.shape)).max() < 2e-4


def test_an_unknown_cfa_pattern_is_rejected(tmp_path):
    nona = "/".join(["RRRGGG"] * 3 + ["GGGBBB"] * 3)
    with pytest.raises(RgbwError, match=r"a\.dng: has a 6x6 cell"):
        read_raw(write_normalized_dng(tmp_path / "a.dng", make_gray_mosaic(0.2, nona), nona))


def test_the_awkward_raws(shared):
    raws = {path.stem: read_raw(path) for path in (shared / "awkward").glob("*.dng")}
    assert np.abs(render_raw(raws["gain-map"]) - 122).max() <= 2  # a corner's red is only 27 DN
    for name in ("baseline-exposure", "no-matrix"):
        assert render_raw(raws[name])[2, 2].tolist() == [122] * 3
    quad, bayer = raws["chart-quad"], raws["chart-bayer"]
    assert (quad.cell, quad.profile) == (QUAD, bayer.profile)
    for row, column in np.ndindex(2, 2):
        assert (quad.mosaic[2 * row :: 4, 2 * column :: 4] == bayer.mosaic[row::2, column::2][::2, ::2]).all()
