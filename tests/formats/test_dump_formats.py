"""Byte order, offset, active area and stride of dumps, in each interface that reads them."""

import contextlib
import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rgbwfuse
from rgbwfuse import DumpFormat, NoiseModel, RgbwError, Sensor
from rgbwfuse.datasets.sensor_resolution import resolve_sensor
from rgbwfuse.formats.multi_frame import open_multi_frame_file
from rgbwfuse.formats.sensor_toml import encode_sensor
from rgbwfuse.sensor.packing import PACKINGS
from rgbwfuse.storage.files import File
from rgbwfuse.training.recipe import load_recipe
from tests.formats.dump_support import (
    BLACK,
    CELL,
    HEIGHT,
    RAW12,
    RAW12_OPTIONS,
    WHITE,
    WIDTH,
    read_result,
    simulate_capture,
    write_camera_file,
    write_sweep,
)
from tests.support import ROOT, run_cli, run_cli_expecting_error

SCENE = simulate_capture(np.linspace(20, 2000, WIDTH))
SIZE = f"{WIDTH}x{HEIGHT}"
FUSE_OPTIONS = ("--sensor", "camera.toml", "--method", "classical")
EMBEDDED_ROWS = np.random.default_rng(7).integers(0, WHITE, (2, WIDTH), np.uint16)


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_camera_file()


def fuse_file(path, *options):
    run_cli("fuse", path, *FUSE_OPTIONS, *options, "--out", "fused.bin", "--force")
    return read_result("fused.bin")


def get_fuse_error(path, *options):
    return run_cli_expecting_error("fuse", path, *FUSE_OPTIONS, *options, "--out", "rejected.bin")


def assert_fuses_as_scene(path, *options):
    np.testing.assert_array_equal(
        fuse_file(path, *options), rgbwfuse.fuse(SCENE, method="classical", sensor="camera.toml")
    )


def pack_raw12(raw_values):
    return DumpFormat(raw_values.shape[::-1], "raw12").pack(raw_values)


@st.composite
def draw_dump_formats(draw):
    packing = draw(st.sampled_from(list(PACKINGS)))
    width, height = 2 * draw(st.integers(1, 6)), 2 * draw(st.integers(1, 4))
    left, top, right, bottom = draw(st.tuples(*[st.integers(0, 5)] * 4))
    size = left + width + right, top + height + bottom
    padding = draw(st.none() | st.integers(0, 9))
    stride = None if padding is None else PACKINGS[packing].count_row_bytes(size[0]) + padding
    byte_order = draw(st.sampled_from([None, "little", "big"])) if packing == "u16" else None
    return DumpFormat(size, packing, stride, byte_order, draw(st.integers(0, 33)), (left, top, width, height))


def decode_pixel(content, dump, x, y):
    """Return one pixel of the stored frame by the definition of its packing, as a reference for `unpack`."""
    bits, group_size = PACKINGS[dump.packing]
    group_bytes = bits * group_size // 8
    start = dump.offset + y * dump.row_stride + x // group_size * group_bytes
    group = content[start : start + group_bytes]
    if group_size == 1:
        return int.from_bytes(group, dump.byte_order or "little")
    low_bits, index = bits - 8, x % group_size
    return group[index] << low_bits | int.from_bytes(group[group_size:], "little") >> index * low_bits & 2**low_bits - 1


@given(draw_dump_formats(), st.integers(0, 2**32 - 1))
def test_unpack_agrees_with_the_definition(dump, seed):
    content = np.random.default_rng(seed).bytes(dump.offset + dump.frame_bytes)
    left, top, width, height = dump.active_area
    expected = [[decode_pixel(content, dump, left + x, top + y) for x in range(width)] for y in range(height)]
    assert dump.unpack(content).tolist() == expected


@given(draw_dump_formats(), st.integers(0, 2**32 - 1))
def test_unpack_inverts_pack(dump, seed):
    raw_values = np.random.default_rng(seed).integers(
        0, 2 ** PACKINGS[dump.packing].bits, dump.active_size[::-1], np.uint16
    )
    np.testing.assert_array_equal(dump.unpack(dump.pack(raw_values)), raw_values)


@pytest.fixture(scope="module")
def scratch_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("dumps")


@given(dump=draw_dump_formats(), content=st.binary(max_size=400))
def test_any_bytes_give_frames_of_the_active_size_or_an_error(scratch_directory, dump, content):
    path, sensor = scratch_directory / "any.raw", Sensor(CELL, 0, 65535, dump=dump)
    path.write_bytes(content.rjust(4, b"\xff"))
    frames = []
    with contextlib.suppress(RgbwError):
        frames.append(rgbwfuse.read_bin(path, sensor))
    with contextlib.suppress(RgbwError):
        frames += open_multi_frame_file(File.of(path), dump).read_frames(sensor.levels)
    assert all(frame.shape == dump.active_size[::-1] for frame in frames)


@given(dump=draw_dump_formats())
def test_a_sensor_file_keeps_the_dump_format(scratch_directory, dump):
    rgbwfuse.write_sensor(scratch_directory / "sensor.toml", Sensor(CELL, BLACK, WHITE, dump=dump))
    assert rgbwfuse.read_sensor(scratch_directory / "sensor.toml").dump == dump


@pytest.mark.parametrize("shape", [(HEIGHT, -1), (-1,)])
@pytest.mark.parametrize("packing", ["raw12", "u16"])
def test_an_npy_of_bytes_is_unpacked(packing, shape):
    np.save("bytes.npy", np.frombuffer(DumpFormat((WIDTH, HEIGHT), packing).pack(SCENE), np.uint8).reshape(shape))
    assert_fuses_as_scene("bytes.npy", "--size", SIZE, "--packing", packing)


def test_a_pgm_of_bytes_is_unpacked():
    cv2.imwrite("bytes.pgm", np.frombuffer(RAW12.pack(SCENE), np.uint8).reshape(HEIGHT, -1))
    assert_fuses_as_scene("bytes.pgm", *RAW12_OPTIONS)


def test_an_npy_of_padded_rows_takes_the_stride():
    np.save("padded.npy", np.pad(SCENE, ((0, 0), (0, 16))))
    assert_fuses_as_scene("padded.npy", "--size", SIZE, "--stride", 2 * WIDTH + 32)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--size", "100x100"], "states its own size of 128x96"),
        (["--size", SIZE, "--byte-order", "big"], "--byte-order cannot apply"),
        (["--size", SIZE, "--offset", 16], "--offset and"),
        (["--active-area", "0,4,128,100"], "exceeds the stored size 128x96"),
        (["--byte-order", "big"], "need --size"),
        (["--offset", 0], "need --size"),
        ([*RAW12_OPTIONS, "--byte-order", "big"], "only to packing u16"),
        (["--size", SIZE, "--offset", -1], "0 or more"),
        (["--size", SIZE, "--active-area", "0,2,128"], "X,Y,W,H"),
        (["--size", SIZE, "--active-area", "0,0,127,96"], "must be even"),
    ],
)
@pytest.mark.parametrize("path", ["pixels.npy", "pixels.bin"])
def test_an_option_that_cannot_apply_is_an_error(path, options, cause):
    np.save("pixels.npy", SCENE)
    rgbwfuse.write_bin("pixels.bin", SCENE, "camera.toml")
    assert cause in get_fuse_error(path, *options)


def write_clip(packing, padding, fill, frame_count, light=400):
    """Write a clip whose rows end in `padding` bytes, of the value `fill` or else random. Return its stride."""
    dump = DumpFormat((WIDTH, HEIGHT), packing)
    content = b"".join(dump.pack(simulate_capture(light, seed=seed)) for seed in range(frame_count))
    rows = np.frombuffer(content, np.uint8).reshape(-1, dump.row_bytes)
    margin = np.random.default_rng(0).integers(0, 256, (len(rows), padding), np.uint8)
    np.hstack([rows, margin if fill is None else np.full_like(margin, fill)]).tofile("clip.raw")
    return dump.row_bytes + padding


@pytest.mark.parametrize("frame_count", [6, 5], ids=["length fits", "length does not fit"])
@pytest.mark.parametrize(("packing", "padding"), [("raw12", 32), ("u16", 128), ("u16", 256)])
@pytest.mark.parametrize("fill", [0, 255])
def test_undeclared_row_padding_in_a_clip_names_the_stride(packing, padding, fill, frame_count):
    stride = write_clip(packing, padding, fill, frame_count)
    message = run_cli_expecting_error(
        "fuse", "clip.raw", "--video", *FUSE_OPTIONS, "--size", SIZE, "--packing", packing, "--out", "frames"
    )
    assert f"--stride {stride}" in message


def test_random_row_padding_names_the_stride():
    stride = write_clip("raw12", 32, None, 6)
    with pytest.raises(RgbwError, match=f"`stride={stride}`"):
        open_multi_frame_file(File.of("clip.raw"), RAW12)


@pytest.mark.parametrize("light", [0, 400, 50000, np.arange(HEIGHT)[:, None] % 8 * 300.0, np.arange(WIDTH) * 60.0])
def test_a_clip_without_padding_is_accepted(light):
    write_clip("raw12", 0, 0, 12, light)
    assert len(open_multi_frame_file(File.of("clip.raw"), RAW12)) == 12


def test_dark_pixels_at_the_start_of_a_clip_are_not_a_header():
    np.full((3, HEIGHT, WIDTH), 4, "<u2").tofile("clip.raw")  # 4x4 frames with headers would fit its length too
    assert len(open_multi_frame_file(File.of("clip.raw"), DumpFormat((WIDTH, HEIGHT)))) == 3


@pytest.mark.parametrize("text", ["grain = {shot = true, read = 1}", '[dump]\nsize = "8x8"\noffset = "1.000"'])
def test_a_value_of_another_type_is_not_read_as_a_number(text):
    with pytest.raises(RgbwError, match=r"must be a number|valid integer"):
        rgbwfuse.read_sensor(write_camera_file(extra=text))


def test_a_clip_takes_one_offset_and_an_active_area_in_each_frame():
    frames = [simulate_capture(seed=seed) for seed in range(3)]
    stored = b"".join(np.vstack([EMBEDDED_ROWS, frame]).astype(">u2").tobytes() for frame in frames)
    Path("clip.raw").write_bytes(b"header!" + stored)
    options = "--size", "128x98", "--offset", 7, "--byte-order", "big", "--active-area", "0,2,128,96"
    run_cli("fuse", "clip.raw", "--video", *FUSE_OPTIONS, *options, "--out", "frames")
    expected = [rgbwfuse.fuse(frame, method="classical", sensor="camera.toml") for frame in frames]
    np.testing.assert_array_equal([read_result(path) for path in sorted(Path("frames").glob("*.bin"))], expected)


@pytest.mark.parametrize("scale", [1, 16], ids=["12 bits", "16 bits"])
def test_big_endian_pixels_are_named_and_then_read(scale):
    (SCENE * scale).astype(">u2").tofile("big.raw")
    (SCENE * scale).astype("<u2").tofile("little.raw")
    options = "--size", SIZE, "--black", BLACK * scale, "--white", (WHITE + 1) * scale - 1
    assert "--byte-order big" in get_fuse_error("big.raw", *options)
    np.testing.assert_array_equal(
        fuse_file("big.raw", *options, "--byte-order", "big"), fuse_file("little.raw", *options)
    )


def test_little_endian_pixels_declared_as_big_are_named():
    SCENE.tofile("little.raw")
    assert "--byte-order little" in get_fuse_error("little.raw", "--size", SIZE, "--byte-order", "big")


@pytest.mark.parametrize("shift", [0, 4, 6, 8])
def test_little_endian_noise_passes_the_byte_order_check(shift):
    raw_values = np.random.default_rng(0).integers(0, 2 ** (16 - shift), SCENE.shape, np.uint16) << shift
    raw_values.tofile("noise.raw")
    actual = rgbwfuse.read_bin("noise.raw", Sensor(CELL, 0, 65535, dump=DumpFormat((WIDTH, HEIGHT))))
    np.testing.assert_array_equal(actual, raw_values)


def test_a_declared_byte_order_disables_the_statistical_check():
    (SCENE * 16).astype(">u2").tofile("big.raw")
    actual = rgbwfuse.read_bin("big.raw", Sensor(CELL, 0, 65535, dump=DumpFormat((WIDTH, HEIGHT), byte_order="little")))
    np.testing.assert_array_equal(actual, (SCENE * 16).byteswap())


@pytest.mark.parametrize(
    "options", [["--size", SIZE, "--offset", 384], ["--size", "128x98", "--active-area", "0,2,128,96"]]
)
def test_header_rows_are_skipped(options):
    Path("header.raw").write_bytes(pack_raw12(np.vstack([EMBEDDED_ROWS, SCENE])))
    assert_fuses_as_scene("header.raw", "--packing", "raw12", *options)


@pytest.mark.parametrize("size", [SIZE, "128x98"])
def test_undeclared_header_rows_name_the_active_area_and_no_stride(size):
    Path("header.raw").write_bytes(pack_raw12(np.vstack([EMBEDDED_ROWS, SCENE])))
    message = get_fuse_error("header.raw", "--packing", "raw12", "--size", size)
    assert "--active-area" in message
    assert "--stride" not in message


def test_row_padding_that_equals_whole_rows_names_the_stride():
    Path("padded.raw").write_bytes(replace(RAW12, stride=196).pack(SCENE))
    assert "--stride 196 would fit" in get_fuse_error("padded.raw", *RAW12_OPTIONS)


def test_the_sensor_file_states_the_layout():
    Path("aligned.raw").write_bytes(bytes(10) + np.pad(SCENE, ((0, 8), (3, 0))).astype(">u2").tobytes())
    write_camera_file(extra='[dump]\nsize = "131x104"\nbyte_order = "big"\noffset = 10\nactive_area = [3, 0, 128, 96]')
    assert_fuses_as_scene("aligned.raw")
    assert rgbwfuse.read_bin("fused.bin", "camera.toml").shape == (HEIGHT // 2, WIDTH // 2)


@pytest.mark.parametrize("path", ["rows.npy", "rows.png"])
def test_the_active_area_applies_to_files_that_state_their_size(path):
    stored = np.vstack([EMBEDDED_ROWS[:1], SCENE])
    np.save("rows.npy", stored)
    cv2.imwrite("rows.png", stored)
    assert_fuses_as_scene(path, "--active-area", "0,1,128,96")


def test_a_recipe_states_the_layout():
    Path("recipe.toml").write_text(
        'method = "lite"\n[data]\nsize = "128x98"\nbyte_order = "big"\noffset = 8\nactive_area = "0,2,128,96"'
    )
    Path("saved.toml").write_text(load_recipe("recipe.toml").to_toml())
    expected = DumpFormat((128, 98), byte_order="big", offset=8, active_area=(0, 2, 128, 96))
    assert resolve_sensor(load_recipe("saved.toml").data.options).dump == expected


@pytest.mark.parametrize("command", ["bundle", "calibrate", "check", "fuse", "rank", "score", "synth", "train", "view"])
@pytest.mark.parametrize("option", ["--byte-order", "--offset", "--active-area"])
def test_every_command_that_reads_dumps_has_the_options(command, option):
    assert option in run_cli(command, "--help")


def test_a_sweep_with_embedded_rows_names_its_active_area_and_keeps_it():
    write_sweep("sweep", encode=lambda raw_values: pack_raw12(np.vstack([EMBEDDED_ROWS, raw_values, EMBEDDED_ROWS])))
    arguments = "calibrate", "--repeats", "sweep", "--cell", CELL, "--size", "128x100", "--packing", "raw12"
    assert "--active-area 0,2,128,96" in run_cli_expecting_error(*arguments)
    run_cli(*arguments, "--active-area", "0,2,128,96", "--out", "fit")
    sensor = rgbwfuse.read_sensor("fit/sensor.toml")
    assert sensor.black == pytest.approx(BLACK, abs=0.2)
    assert sensor.dump.active_area == (0, 2, 128, 96)


@pytest.mark.parametrize("name", ["scene.bayer", "scene"])
def test_view_reads_a_named_dump_with_any_suffix(name):
    Path("control.raw").write_bytes(RAW12.pack(SCENE))
    shutil.copy("control.raw", name)
    for path in (name, "control.raw"):
        run_cli("view", path, "--sensor", "camera.toml", *RAW12_OPTIONS, "--demosaic", "bilinear", "--out", "images")
    assert Path("images/scene.png").read_bytes() == Path("images/control.png").read_bytes()


def test_view_prints_the_summary_and_names_a_skipped_dump():
    Path("dumps").mkdir()
    for name in ("first.raw", "second.bayer"):
        Path("dumps", name).write_bytes(RAW12.pack(SCENE))
    options = "--sensor", "camera.toml", *RAW12_OPTIONS, "--demosaic", "bilinear", "--out", "images"
    messages = run_cli("view", "dumps", *options, stream="stderr")
    assert "(from camera.toml, with options size, packing); 1 frame" in messages
    assert "second.bayer" in messages


def test_a_format_1_sensor_file_opens_whole_and_is_written_with_row_std():
    path = ROOT / "tests/released/sensor-format-1.toml"
    levels, defects = rgbwfuse.RawLevels(256.25, 4095), {"mosaic": [(100, 40), (3, 7)]}
    noise = rgbwfuse.NoiseProfile({24: NoiseModel(2, 40, 4), 30: NoiseModel(4, 150, 9)}, levels, "single")
    dump = DumpFormat((256, 192), "raw12", 400)
    expected = Sensor(CELL, 256.25, 4095, "full", "GBRG", NoiseModel(0.5, 4), noise, defects, dump)
    assert rgbwfuse.read_sensor(path) == expected
    migrated_text = path.read_text().replace("format = 1", "format = 3").replace("row =", "row_std =")
    assert encode_sensor(expected) == migrated_text


def test_a_sensor_file_with_new_keys_is_format_2():
    assert encode_sensor(Sensor(CELL, BLACK, WHITE, dump=replace(RAW12, offset=4))).startswith("format = 2\n")
