"""Other CFA patterns, levels and dump formats."""

import json
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rgbwfuse
from rgbwfuse import Cell, DumpFormat, Flaws, NoiseModel, NoiseProfile, RawLevels, RgbwError, Sensor, read_sensor
from rgbwfuse.formats.image import read_photo
from rgbwfuse.sensor.layout import pad_mosaic
from rgbwfuse.sensor.packing import PACKINGS
from rgbwfuse.sensor.pattern import DIHEDRAL_TRANSFORMS
from rgbwfuse.simulation.readout import simulate_readout
from tests.support import (
    CROPS,
    LEVELS,
    MOSAICS,
    PROFILE,
    compute_raw_psnr,
    copy_directory,
    make_sensor,
    make_synthetic_pair,
    run_cli,
    run_cli_expecting_error,
)

KODAK = "WBWG/BWGW/WGWR/GWRW"
CHALLENGE, QUAD = (read_sensor(name).cell for name in ("fusion", "quad-remosaic"))
LIGHT = np.array([400, 300, 200, 700])
DEEP = RawLevels(256, 4092)  # four times the challenge's
SENSOR_FILE = f"""format = 1
cell = "{KODAK}"
mode = "binned"
black = 256
white = 4095

[dump]
size = [64, 48]
packing = "raw12"
stride = 112
"""
shifts, moves = st.tuples(st.integers(0, 3), st.integers(0, 3)), st.sampled_from(DIHEDRAL_TRANSFORMS)


def make_painted_mosaic(cell, height=48, width=64):
    return LIGHT[Cell.parse(cell).tiled(height, width)].astype(np.uint16)


@pytest.mark.parametrize(
    ("packing", "stored", "raw"),
    [
        ("raw10", "FF 00 AA 55 93", [0x3FF, 0x000, 0x2A9, 0x156]),
        ("raw12", "AB 12 3C DE 45 6F", [0xABC, 0x123, 0xDEF, 0x456]),
        ("raw14", "FF 00 AA 55 7F 20 0C", [0x3FFF, 0x0001, 0x2A82, 0x1543]),
        ("u16", "34 12 01 00 00 01 FF FF", [0x1234, 1, 256, 65535]),
    ],
)
def test_packing_agrees_with_reference_bytes(packing, stored, raw):
    dump, content = DumpFormat((4, 2), packing), bytes.fromhex(stored) * 2
    assert dump.unpack(content).tolist() == [raw] * 2 and dump.pack(np.array([raw] * 2, np.uint16)) == content


@given(st.sampled_from(list(PACKINGS)), st.integers(1, 9), st.integers(1, 4), st.integers(0, 9), st.integers(0, 99))
def test_packing_round_trips(packing, columns, rows, padding, seed):
    raw = np.random.default_rng(seed).integers(2 ** PACKINGS[packing].bits, size=(2 * rows, 2 * columns), dtype="u2")
    dump = DumpFormat(raw.shape[::-1], packing, PACKINGS[packing].count_row_bytes(2 * columns) + padding)
    content = dump.pack(raw)
    assert (dump.unpack(content) == raw).all() and (dump.unpack(content[: len(content) - padding]) == raw).all()


def test_a_dump_of_the_wrong_size_says_what_was_expected_and_what_fits(tmp_path):
    (tmp_path / "a.raw").write_bytes(bytes(64 * 48 * 5 // 4))
    arguments = "view", tmp_path / "a.raw", "--out", tmp_path / "out"
    assert "give --size WxH" in run_cli_expecting_error(*arguments)
    message = run_cli_expecting_error(*arguments, "--size", "64x48")
    assert "a.raw: has 3,840 bytes, but 64x48 in u16 takes 6,144; --packing raw10 would fit" in message
    assert "shorter than a row" in run_cli_expecting_error(*arguments, "--size", "64x48", "--stride", 100)
    assert "12-bit dumps need their own levels" in run_cli_expecting_error(
        *arguments, "--size", "64x48", "--packing", "raw12"
    )


@pytest.mark.parametrize("suffix", [".png", ".tif", ".npy", ".raw", ".bin"])
def test_every_format_is_read_wherever_a_bin_is(suffix, dataset, submission, tmp_path):
    for source in (dataset, submission):
        for path in list(copy_directory(source, tmp_path / source.name).rglob("*.bin")):
            raw, target = rgbwfuse.read_bin(path), path.with_suffix(suffix)
            path.unlink()
            if suffix in (".raw", ".bin"):
                target.write_bytes(DumpFormat((128, 80), "raw10", 176).pack(raw))
            else:
                np.save(target, raw.astype(">i4")) if suffix == ".npy" else cv2.imwrite(str(target), raw)
    dump = ["--size", "128x80", "--packing", "raw10", "--stride", 176]
    directory, submission_directory = tmp_path / dataset.name, tmp_path / submission.name
    run_cli("fuse", directory, "--method", "classical", "--gains", 24, "--out", tmp_path / "out", *dump)
    name = "rgbw_002_halfres_24db.bin"
    assert (tmp_path / "out" / name).read_bytes() == (submission / name).read_bytes()
    assert "valid fusion submission" in run_cli("check", submission_directory, "--inputs", directory, *dump)
    assert "3 scenes" in run_cli("synth", directory, "--out", tmp_path / "again", *dump)


@pytest.mark.parametrize("array", [np.zeros((4, 4)), np.zeros((4, 4, 3), int), np.array([None])], ids=range(3))
def test_an_npy_file_of_anything_but_codes_is_rejected(array, tmp_path):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(RgbwError, match=r"a\.npy: .*integer raw values"):
        rgbwfuse.read_bin(tmp_path / "a.npy")


@given(st.sampled_from([CHALLENGE, QUAD, Cell.parse("GBRG")]), *[st.tuples(st.integers(0, 40), st.integers(0, 9))] * 2)
def test_padding_keeps_the_phase(cell, rows, columns):
    padded = pad_mosaic(make_painted_mosaic(cell, 10, 14), rows, columns, cell.side)
    assert (padded == make_painted_mosaic(cell.shifted(-rows[0], -columns[0]), *padded.shape)).all()


@given(moves, shifts)
def test_any_shift_or_mirror_bins_to_its_pattern(move, shift):
    sensor = Sensor(CHALLENGE.moved(move).shifted(*shift), 64, 1023)
    frame = rgbwfuse.MosaicFrame(make_painted_mosaic(sensor.cell, 8, 12), sensor).binned()
    assert (frame.bayer == make_painted_mosaic(sensor.pattern, 4, 6)).all() and (frame.white == LIGHT[3]).all()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (SENSOR_FILE.replace(KODAK, "WRWG/BWGW/WGWR/GWBW"), "WRWG/BWGW/WGWR/GWBW cannot be binned"),
        (SENSOR_FILE.replace(KODAK, str(QUAD)), "no white pixels"),
        (SENSOR_FILE.replace(KODAK, "WBWG/BWGW"), "is not a cell"),
        (SENSOR_FILE.replace("black = 256", "blak = 256"), "blak: is not a known setting"),
        (SENSOR_FILE.replace("256", "5000"), "black < white"),
        (SENSOR_FILE.replace("raw12", "raw11"), "not a packing"),
        ('pattern = "GBRG"\n' + SENSOR_FILE, "bins to BGGR"),
    ],
    ids=range(7),
)
def test_a_bad_sensor_file_is_named(text, cause, tmp_path):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(RgbwError, match=rf"(?s)s\.toml: .*{cause}"):
        read_sensor(tmp_path / "s.toml")


def test_a_sensor_file_as_people_save_it_and_as_we_do(tmp_path):
    typed = SENSOR_FILE.replace(KODAK, KODAK.lower().replace("/", " / ")).replace("[64, 48]", '"64X48"')
    (tmp_path / "s.toml").write_bytes(typed.replace("raw12", "RAW12").replace("\n", "\r\n").encode("utf-8-sig"))
    sensor = Sensor(KODAK, 256, 4095, dump=DumpFormat((64, 48), "raw12", 112))
    assert read_sensor(tmp_path / "s.toml") == sensor
    noise = NoiseProfile({6.5: NoiseModel(2, 9, 0.25)}, sensor.levels, "single")
    full = replace(sensor.in_mode("full"), grain=NoiseModel(0.5, 1), noise=noise, stuck={"mosaic": [(3, 5)]})
    rgbwfuse.write_sensor(tmp_path / "s.toml", full)
    assert read_sensor(tmp_path / "s.toml") == full


def test_a_noise_profile_converts_itself_to_the_frames_codes(dataset, tmp_path):
    loaded = rgbwfuse.read_dataset(dataset)
    frame = loaded.frame(loaded.scenes[0], 42)
    stored = {"black": 256, "white": 4092, "gains": {"42": {"shot": 12.19 * 4, "read": 607 * 16}}}
    (tmp_path / "n.json").write_text(json.dumps(stored))
    expected = rgbwfuse.fuse(frame, noise=NoiseModel(12.19, 607))
    deep = rgbwfuse.RgbwFrame(frame.bayer * 4, frame.white * 4, frame.sensor.with_levels(DEEP))
    for profile in (tmp_path / "n.json", "mipi"):
        noise = rgbwfuse.read_noise(profile).at(42)
        assert np.abs(rgbwfuse.fuse(deep, noise=noise) / 4 - expected).max() < 0.8
        assert np.abs(rgbwfuse.fuse(frame, noise=noise).astype(int) - expected).max() <= 1


def test_a_set_keeps_and_records_its_sensor_and_gains(photos, tmp_path):
    scores = {}
    for name, levels in {"ten": [], "twelve": ["--black", 256, "--white", 4095]}.items():
        directory = tmp_path / name
        run_cli("synth", photos, "--out", directory, "--gains", "12,30", "--pattern", "RGGB", *levels)
        assert all("3 scenes at 12, 30 dB" in run_cli("check", directory, *options) for options in ([], levels))
        run_cli("fuse", directory, "--out", directory / "s.zip")
        scores[name] = json.loads(
            run_cli("score", directory / "s.zip", "--truth", directory, "--lpips", "none", "--json")
        )
        for path in ("s.zip", "GT_bayer"):
            run_cli("view", directory / path, "--out", tmp_path / f"{name}-png", "--demosaic", "bilinear")
    assert scores["twelve"]["PSNR"] == pytest.approx(scores["ten"]["PSNR"], abs=0.5)
    for path in (tmp_path / "ten-png").glob("*.png"):
        assert read_photo(path).mean() == pytest.approx(read_photo(tmp_path / "twelve-png" / path.name).mean(), abs=2)
    target = rgbwfuse.read_bin(next(directory.glob("GT_bayer/*/*")), directory / "sensor.toml")
    assert len(np.unique(target % 4)) == 4
    for option in (["--black", 64], ["--pattern", "GBRG"], ["--sensor", "fusion"], ["--track", "quad-remosaic"]):
        assert "sensor.toml: records" in run_cli_expecting_error("check", directory, *option)
    assert "records" in run_cli_expecting_error("score", tmp_path / "ten/s.zip", "--truth", directory)


@pytest.mark.parametrize("kind", ["bin", "dng"])
def test_training_keeps_a_deep_sources_shadows(kind, tmp_path):
    sensor, shadows = make_sensor(black=1024, white=16383), 1024 + np.arange(64 * 64).reshape(64, 64) // 32
    rgbwfuse.write_bin(tmp_path / "a.bin", shadows, sensor)
    rgbwfuse.write_dng(tmp_path / "a.dng", shadows, PROFILE, sensor)
    source = tmp_path / f"a.{kind}"
    patches = rgbwfuse.PatchDataset(
        source, None, rgbwfuse.Augmentation(flips=False), sensor=sensor if kind == "bin" else None
    )
    assert len(patches[0]["truth"].unique()) == 128


@pytest.mark.parametrize(
    ("cell", "options", "cause"),
    [
        (CHALLENGE.shifted(2, 0), ["--pattern", "RGGB"], None),
        (CHALLENGE.moved(DIHEDRAL_TRANSFORMS[1]), ["--sensor", "s.toml"], None),
        (CHALLENGE, ["--pattern", "RGGB"], "does not fit the cell"),
        (CHALLENGE.moved(DIHEDRAL_TRANSFORMS[1]), [], "an RGBW mosaic whose cell is"),
        (QUAD, [], "a Quad Bayer mosaic"),
    ],
)
def test_a_mosaic_source_has_the_right_colors_or_is_rejected(cell, options, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rgbwfuse.write_bin("a.bin", make_painted_mosaic(cell))
    if cause:
        assert cause in run_cli_expecting_error("synth", "a.bin", "--out", "set", *options)
        assert cause in run_cli_expecting_error("fuse", "a.bin", "--out", "b.bin", *options)
        return
    rgbwfuse.write_sensor("s.toml", Sensor(cell, 64, 1023))
    run_cli("synth", "a.bin", "--out", "set", *options)
    loaded = rgbwfuse.read_dataset("set")
    assert (loaded.truth(loaded.scenes[0]) == make_painted_mosaic(loaded.sensor.pattern, 24, 32)).all()
    item = rgbwfuse.PatchDataset("set", rgbwfuse.Sampling(patch=16))[0]
    assert (LEVELS.to_codes(item["truth"][0].numpy()) == make_painted_mosaic("GBRG", 16, 16)).all()


@pytest.mark.parametrize("mode", ["binned", "full"])
def test_a_packed_mosaic_is_fused_and_viewed(mode, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "s.toml").write_text(SENSOR_FILE.replace("binned", mode))
    sensor = read_sensor("s.toml")
    (tmp_path / "m.raw").write_bytes(sensor.dump.pack(make_painted_mosaic(KODAK) * 4))
    for name in ("x.bin", "x.dng", "x.png"):
        assert str(sensor.pattern) in run_cli(
            "fuse", "m.raw", "--sensor", "s.toml", "--out", name, "--method", "classical"
        )
    size = (24, 32) if mode == "binned" else (48, 64)
    assert (rgbwfuse.read_bin("x.bin", sensor) == make_painted_mosaic(sensor.pattern, *size) * 4).all()
    assert rgbwfuse.read_raw("x.dng").pattern == sensor.pattern
    run_cli("view", "m.raw", "--sensor", "s.toml", "--out", "grey")
    run_cli("view", "m.raw", "--sensor", "s.toml", "--out", "plain", "--info", "none")
    for path, color in (("x.png", [1200] * 3), ("grey/m.png", [1200] * 3), ("plain/m.png", LIGHT[:3] * 4)):
        expected = 255 * sensor.levels.to_unit(np.array(color)) ** (1 / 2.2)
        assert read_photo(path).shape[:2] == size and np.abs(read_photo(path)[8:-8, 8:-8] - expected).max() < 3


def test_a_dump_without_colour_data_gets_a_note(tmp_path):
    rgbwfuse.write_bin(tmp_path / "a.bin", make_synthetic_pair()[0])
    assert "No color profile for 1 scene" in run_cli(
        "view", tmp_path / "a.bin", "--out", tmp_path / "out", stream="stderr"
    )


def test_names_need_no_gain_unless_a_profile_does(dataset, tmp_path):
    for plane in "BC":
        (tmp_path / "in").mkdir(exist_ok=True)
        shutil.copy(next(dataset.rglob(f"*001*24db_Dbin{plane}.bin")), tmp_path / f"in/frame_000_Dbin{plane}.bin")
    run_cli("fuse", tmp_path / "in", "--out", tmp_path / "out")
    assert rgbwfuse.read_bin(tmp_path / "out/frame_000.bin").shape == (80, 128)
    assert "valid" in run_cli("check", tmp_path / "out", "--inputs", tmp_path / "in")
    assert "needs the frame's gain" in run_cli_expecting_error(
        "fuse", tmp_path / "in", "--out", tmp_path / "x", "--noise", "mipi"
    )
    run_cli("fuse", tmp_path / "in", "--out", tmp_path / "x", "--noise", "mipi", "--gain", 24)


@pytest.mark.parametrize("mode", ["binned", "full"])
@pytest.mark.parametrize(
    ("move", "shift"),
    [(DIHEDRAL_TRANSFORMS[0], (0, 2)), (DIHEDRAL_TRANSFORMS[1], (2, 0)), (DIHEDRAL_TRANSFORMS[2], (1, 3))],
)
def test_the_real_mosaics_shifted_mirrored_deepened_and_packed_fuse_as_well(shared, mode, move, shift, tmp_path):
    mosaics, targets = (rgbwfuse.read_dataset(path) for path in (MOSAICS, CROPS if mode == "binned" else MOSAICS))
    scale, differences = 2 if mode == "binned" else 1, []
    for scene, clean in list(zip(mosaics.scenes, targets.scenes, strict=True))[::5]:
        for gain in (24, 42):
            mosaic, target = mosaics.frame(scene, gain).mosaic, targets.truth(clean)
            changed = move.apply(mosaic)[shift[0] :, shift[1] :][:248, :248] * 4
            dump = DumpFormat((248, 248), "raw12", 384)
            sensor = Sensor(CHALLENGE.moved(move).shifted(*shift), DEEP.black, DEEP.white, mode, dump=dump)
            if mode == "full":
                sensor = sensor.with_pattern(move.transform_pattern(mosaics.sensor.pattern).shifted(*shift))
            sensor = replace(sensor, grain=mosaics.sensor.grain)
            (tmp_path / "m.raw").write_bytes(dump.pack(changed))
            actual = rgbwfuse.fuse(rgbwfuse.read_frame(tmp_path / "m.raw", sensor=sensor))[:-2, :-2] / 4
            top, left = (-(-lines // scale) for lines in shift)
            baseline, target = (
                move.apply(frame)[top:, left:][: len(actual), : len(actual)]
                for frame in (rgbwfuse.fuse(mosaic, sensor=mosaics.sensor.in_mode(mode)), target)
            )
            differences.append(compute_raw_psnr(actual, target) - compute_raw_psnr(baseline, target))
    assert abs(np.mean(differences)) < 0.1


def simulate_residual(planes=1, black=64, **flaws):
    levels, flat = RawLevels(black, 1023), np.full((400, 400), black, np.uint16)
    noisy = simulate_readout(
        [flat] * planes, [NoiseModel(0, 100)] * planes, levels, Flaws(**flaws), np.random.default_rng(0)
    )
    return np.array(noisy) - black


def test_the_simulator_samples_each_artifact():
    baseline = simulate_residual()[0]
    assert baseline.std() == pytest.approx(10, rel=0.02) and baseline.mean(1).std() < 0.6 and baseline.max() < 50
    rows, columns = simulate_residual(2, row_noise=0.3).mean(2), simulate_residual(column_noise=0.5).mean(1)
    assert (rows.std(), columns.std()) == pytest.approx((3, 5), rel=0.15) and np.corrcoef(rows)[0, 1] > 0.9
    stuck = simulate_residual(stuck=0.006)
    assert ((stuck == 959).mean(), (stuck == -64).mean()) == pytest.approx((0.005, 0.001), rel=0.2)
    hot = simulate_residual(2, stuck=0.006) > 400
    assert hot.mean() == pytest.approx(0.01, rel=0.1) and hot.all(0).mean() < 0.001
    assert (np.abs(simulate_residual(tails=0.02)) > 50).mean() == pytest.approx(0.02 * 0.21, rel=0.2)
    assert abs(simulate_residual(black_error=0.2).mean()) == pytest.approx(2, abs=0.1)
    assert simulate_residual(low_black=1).min() >= -32 > baseline.min() and simulate_residual(
        black=0
    ).mean() == pytest.approx(4, abs=0.1)
    assert simulate_residual(stuck=0.1, flaw_chance=0).max() < 50


@pytest.mark.parametrize(("factor", "variance"), [(0, 0), (2, 2)])
def test_a_recipe_sets_flaws_and_any_amount_of_grain(factor, variance, tmp_path):
    from rgbwfuse.training.recipe import load_recipe

    cv2.imwrite(str(tmp_path / "a.png"), np.full((160, 160, 3), 128, np.uint8))
    recipe = load_recipe("lite", {"augment.grain": factor, "augment.stuck": 0.01})
    item = rgbwfuse.PatchDataset(tmp_path, recipe.data, recipe.augment)[0]
    green = item["truth"][0, ::2, ::2] * LEVELS.span
    assert green.var().item() == pytest.approx(variance * (0.0625 * green.mean().item() + 0.5), rel=0.2)
    assert (item["bayer"] - item["truth"]).max() > 0.3
    run_cli("synth", tmp_path / "a.png", "--out", tmp_path / "set", "--flaw", f"grain={factor}", "--flaw", "stuck=0.01")
    assert (rgbwfuse.read_bin(next(tmp_path.glob("set/GT*/*/*")))[::2, ::2].std() > 0) == bool(factor)
