"""`synth` and `PatchDataset` produce frames with the stated noise, reproducibly."""

import json
import shutil

import numpy as np
import pytest
import torch

import rgbwfuse
from rgbwfuse import Augmentation, PatchDataset, Sampling
from rgbwfuse.formats.image import encode_image
from rgbwfuse.simulation.frame_store import StoredFrame
from tests.support import (
    CROPS,
    GRAIN,
    LEVELS,
    MOSAICS,
    PROFILE,
    copy_directory,
    make_sensor,
    read_directory_files,
    run_cli,
    run_cli_expecting_error,
)

MEASURED = {"24": {"shot": 1.546, "read": 11.65}, "42": {"shot": 12.17, "read": 607}}


def test_calibrate_finds_the_real_sensor(shared):
    for directory, variance_factor, tolerance in ((MOSAICS, 1, 0.03), (CROPS, 0.5, 0.05)):
        actual = json.loads(run_cli("calibrate", directory, "--json"))
        for gain, model in MEASURED.items():
            assert actual[gain] == pytest.approx(
                {name: value * variance_factor for name, value in model.items()}, rel=tolerance
            )
    assert rgbwfuse.calibrate(MOSAICS).at(42).read == pytest.approx(607 / 2, rel=0.03)


def test_binning_the_real_mosaics_gives_the_real_crops(shared, tmp_path):
    run_cli("synth", MOSAICS, "--out", tmp_path)
    actual, expected = (
        {name: data for name, data in read_directory_files(directory).items() if name.endswith(".bin")}
        for directory in (tmp_path, CROPS)
    )
    assert len(actual) == 175
    assert actual == expected


def test_synth_then_calibrate_returns_the_preset(tmp_path):
    ramp = 64 + 959 * np.linspace(0, 1, 600) ** 3
    rgbwfuse.write_bin(tmp_path / "clean/scene.bin", np.tile(ramp, (600, 1)))
    run_cli("synth", tmp_path / "clean", "--out", tmp_path / "set")
    run_cli("calibrate", tmp_path / "set", "--out", tmp_path / "fit")
    for gain in (24, 42):
        actual, preset = rgbwfuse.read_noise(tmp_path / "fit/noise.json").at(gain), rgbwfuse.read_noise("mipi").at(gain)
        assert (actual.shot, actual.read) == pytest.approx((preset.shot, preset.read), rel=0.03)
    assert (tmp_path / "fit/variance.png").read_bytes()[1:4] == b"PNG"


def test_calibrate_from_repeats_and_only_of_a_still_scene(tmp_path):
    rng, model = np.random.default_rng(0), rgbwfuse.NoiseModel(3, 80)
    scene = np.tile(64 + 959 * np.linspace(0, 1, 300) ** 2, (300, 1))
    for index in range(6):
        rgbwfuse.write_bin(tmp_path / f"30dB/shot{index}.bin", model.sample(scene, rng, LEVELS))
    assert json.loads(run_cli("calibrate", "--repeats", tmp_path, "--json"))["30"] == pytest.approx(
        {"shot": 3, "read": 80}, rel=0.05
    )
    rgbwfuse.write_bin(tmp_path / "30dB/shot6.bin", model.sample(scene.T, rng, LEVELS))
    assert "static scene" in run_cli_expecting_error("calibrate", "--repeats", tmp_path)


def test_the_same_seed_gives_the_same_bytes(photos, dataset, tmp_path):
    for seed in (1, 2):
        run_cli("synth", photos, "--out", tmp_path / str(seed), "--seed", seed)
    run_cli("synth", photos, "--out", tmp_path / "again", "--seed", 1)
    assert (
        read_directory_files(tmp_path / "1")
        == read_directory_files(tmp_path / "again")
        != read_directory_files(tmp_path / "2")
    )
    assert "valid fusion dataset" in run_cli("check", dataset)


def test_unreadable_sources_are_all_named_and_nothing_is_written(photos, tmp_path):
    directory = copy_directory(photos, tmp_path / "photos")
    for name in ("bad.jpg", "bad.nef"):
        (directory / name).write_text("text")
    message = run_cli_expecting_error("synth", directory, "--out", tmp_path / "set")
    assert "bad.jpg" in message
    assert "bad.nef" in message
    assert [path.name for path in tmp_path.iterdir()] == ["photos"]


@pytest.mark.parametrize("kind", ["photo", "bayer", "raw"])
def test_white_does_not_leak_the_residual_noise_of_the_ground_truth(tmp_path, kind):
    noisy_bayer = GRAIN.sample(np.full((128, 128), 200), np.random.default_rng(0))
    if kind == "photo":
        (tmp_path / "a.png").write_bytes(encode_image(np.full((256, 256, 3), 150, np.uint8)))
    elif kind == "bayer":
        rgbwfuse.write_bin(tmp_path / "a.bin", noisy_bayer)
    else:
        rgbwfuse.write_dng(tmp_path / "a.dng", noisy_bayer, PROFILE, make_sensor("RGGB"))
    rgbwfuse.synth(tmp_path, tmp_path / "set", gains=[0])
    synthetic = rgbwfuse.read_dataset(tmp_path / "set")
    frame = synthetic.frame(synthetic.scenes[0], 0)
    green, white = frame.bayer[::2, ::2].ravel(), frame.white[::2, ::2].ravel()
    assert abs(np.corrcoef(green, white)[0, 1]) < 0.08
    assert green.std() > 0.5
    assert 1.1 < (white.mean() - 64) / (green.mean() - 64) < 3


def test_a_photograph_comes_back_through_the_isp_in_its_own_color(tmp_path):
    (tmp_path / "a.png").write_bytes(encode_image(np.full((64, 64, 3), (200, 130, 90), np.uint8)))
    rgbwfuse.synth(tmp_path, tmp_path / "set", seed=3)
    synthetic = rgbwfuse.read_dataset(tmp_path / "set")
    color = rgbwfuse.render(synthetic.truth(synthetic.scenes[0]), synthetic.scenes[0].profile()).mean((0, 1))
    assert color / color[1] == pytest.approx([200 / 130, 1, 90 / 130], rel=0.04)


@pytest.mark.parametrize("width", [5, 12, 13, 35, 36, 37, 61])
def test_any_window_is_read_from_the_store(tmp_path, width):
    pixels = np.arange(20 * width * 2, dtype=np.uint16).reshape(20, width, 2)
    stored = StoredFrame.write(tmp_path / "frame", pixels, 12)
    padded = np.pad(pixels, ((0, 0), (0, stored.width - width), (0, 0)), "reflect")
    for size in (7, 12):
        for left in range(stored.width - size + 1):
            assert (stored.read(3, left, size) == padded[3 : 3 + size, left : left + size]).all()


@pytest.mark.slow
def test_workers_give_the_same_stream_with_all_noise_fresh(photos):
    patches = PatchDataset(photos, Sampling(patch=48, gains=[42]), length=8)

    def read_two_epochs(**options):
        loader, items = torch.utils.data.DataLoader(patches, 2, **options), []
        for epoch in range(2):
            patches.set_epoch(epoch)
            items += loader
        return {name: torch.cat([batch[name] for batch in items]) for name in items[0]}

    serial, parallel = read_two_epochs(), read_two_epochs(num_workers=2, persistent_workers=True)
    assert all(torch.equal(serial[name], parallel[name]) for name in serial)
    fields = torch.cat([serial["bayer"] - serial["truth"], serial["white"]]).diff().diff(dim=2).flatten(1)
    assert (torch.corrcoef(fields) - torch.eye(32)).abs().max() < 0.3


@pytest.mark.parametrize("augmentation", [{}, {"mixup": 1}, {"cutmix": 1}, {"exposure": 3}], ids=str)
def test_each_patch_has_the_noise_it_states(photos, dataset, augmentation):
    patches = PatchDataset([photos, dataset], Sampling(generated=1), Augmentation(**augmentation), length=40)
    ratios = []
    for item in patches:
        unclipped = item["truth"] < 0.6
        variance = item["noise"][0] * item["truth"].clamp_min(0) + item["noise"][1]
        if unclipped.sum() > 2000:
            ratios.append(((item["bayer"] - item["truth"]).square() / variance)[unclipped].mean())
    assert len(ratios) > 25
    assert min(ratios) > 0.85
    assert max(ratios) < 1.2


def test_the_loader_keeps_the_phase_and_needs_its_sources_only_once(tmp_path):
    bayer = np.tile([[200, 300], [400, 200]], (30, 40))
    rgbwfuse.write_bin(tmp_path / "in/a.bin", bayer)
    patches = PatchDataset(tmp_path / "in", Sampling(patch=32), length=24, scratch=tmp_path)
    shutil.rmtree(tmp_path / "in")
    for item in patches:
        assert (LEVELS.to_codes(item["truth"][0].numpy()) == bayer[:32, :32]).all()
    patches.close()
    assert not list(tmp_path.iterdir())
