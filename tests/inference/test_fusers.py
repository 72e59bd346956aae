from dataclasses import replace

import numpy as np
import pytest
import torch

import rgbwfuse
from rgbwfuse import BayerPattern, NetworkFuser, NoiseModel, RgbwFrame
from rgbwfuse.networks.checkpoint import ModelInfo, load_model, save_model
from rgbwfuse.networks.pretrained import find_pretrained_weights
from tests.networks.support import build_perturbed_network
from tests.support import (
    BASELINE_NAMES,
    CROPS,
    GRAIN,
    LEVELS,
    compute_raw_psnr,
    copy_directory,
    make_sensor,
    make_synthetic_pair,
    read_directory_files,
    run_cli,
    run_cli_expecting_error,
)

METHODS = ["classical", "lite"]


def read_typical_scene(dataset):
    dataset_index = rgbwfuse.read_dataset(dataset)
    scene = min(
        dataset_index.scenes, key=lambda scene: abs(dataset_index.truth(scene).mean() - 160)
    )  # of typical brightness
    return dataset_index.frame(scene, 42), dataset_index.truth(scene)


@pytest.mark.parametrize("name", ["lite", "dual-branch"])
@pytest.mark.parametrize("pattern", ["GBRG", "GRBG"])
def test_tiles_match_the_whole_frame(name, pattern):
    network = (
        load_model(find_pretrained_weights("lite")["fusion"])[0] if name == "lite" else build_perturbed_network(name)
    )
    rng, noise = np.random.default_rng(0), NoiseModel(12, 600, levels=LEVELS)
    signal = 64 + np.add.outer(np.arange(130), np.arange(198))
    frame = RgbwFrame(noise.sample(signal, rng), noise.sample(2 * signal - 64, rng), make_sensor(pattern))
    difference = NetworkFuser(network, tile=32)(frame).astype(int) - NetworkFuser(network)(frame)
    assert np.abs(difference).max() <= 1 and np.abs(difference).mean() < 0.02


@pytest.mark.parametrize("pattern", list(BayerPattern))
def test_a_network_always_sees_gbrg(pattern):
    class Probe(torch.nn.Module):
        def forward(self, bayer, white):
            inputs.append(LEVELS.to_codes(bayer[0, 0, :2, :2].numpy()).tolist())
            return white

    inputs, bayer = [], pattern.mosaic(np.broadcast_to([400, 200, 300], (34, 50, 3)))
    white = make_synthetic_pair(34, 50)[0]
    assert (NetworkFuser(Probe(), tta=True, tile=32)(RgbwFrame(bayer, white, make_sensor(pattern))) == white).all()
    assert len(inputs) >= 8 and all(cell == [[200, 300], [400, 200]] for cell in inputs)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("noise", [None, NoiseModel(1.5, 12)], ids=["estimated", "declared"])
def test_flat_stays_flat(method, noise):
    for level in (64, 70, 512, 1023):
        for white in (min(2 * level - 64, 1023), 1023):
            result = rgbwfuse.fuse(np.full((34, 50), level), np.full((34, 50), white), method, noise=noise)
            assert np.abs(result.astype(int) - level).max() <= (
                0.5 * noise.variance(np.array(level - 64)) ** 0.5 + 1 if noise else 0
            )


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_full_frame_is_denoised_where_white_saturates_and_where_not(method):
    rng, noise = np.random.default_rng(0), rgbwfuse.read_noise("mipi").at(42)
    signal = np.tile(np.linspace(20, 750, 1800), (1200, 1))
    fused = rgbwfuse.fuse(noise.sample(64 + signal, rng), noise.sample(64 + 2 * signal, rng), method)
    for columns in (slice(0, 900), slice(1500, 1800)):
        error = (fused - (64 + signal))[:, columns]
        sigma = noise.variance(signal[:, columns]).mean() ** 0.5
        assert error.std() < 0.2 * sigma and abs(error.mean()) < 0.1 * sigma


@pytest.mark.parametrize("method", METHODS)
def test_white_helps_and_other_sensors_work(method, dataset):
    frame, target = read_typical_scene(dataset)
    noise = rgbwfuse.read_noise("mipi").at(42)
    psnr_with_white = compute_raw_psnr(rgbwfuse.fuse(frame, method=method), target)
    without_white = replace(frame, white=np.full_like(target, 1023), noise=noise)
    assert (
        psnr_with_white
        > compute_raw_psnr(rgbwfuse.fuse(without_white, method=method), target) + 0.2
        > compute_raw_psnr(frame.bayer, target) + 4
    )
    scaled = [plane[1:-1] * 16 + 1000 for plane in (frame.bayer, frame.white, target)]
    fused = rgbwfuse.fuse(*scaled[:2], method, sensor=make_sensor("RGGB", 2024, 17368))
    assert compute_raw_psnr(fused / 16, scaled[2] / 16) == pytest.approx(psnr_with_white, abs=0.5)


@pytest.mark.parametrize("method", METHODS)
def test_a_clean_frame_changes_by_less_than_its_residual_noise(method, photos, tmp_path):
    rgbwfuse.synth(photos, tmp_path, gains=[0])
    dataset_index = rgbwfuse.read_dataset(tmp_path)
    for scene in dataset_index.scenes:
        frame = dataset_index.frame(scene, 0)
        grain = GRAIN.variance(frame.bayer - 64.0).mean()
        assert np.mean((rgbwfuse.fuse(frame, method=method) - frame.bayer.astype(float)) ** 2) < grain


def test_grain_is_seeded_and_of_the_sensors_size():
    flat = np.full((200, 200), 464)
    first, again, other = (rgbwfuse.fuse(flat, flat, grain=1, seed=seed) for seed in (0, 0, 1))
    assert (first == again).all() and (first != other).any()
    assert first.var() == pytest.approx(GRAIN.variance(np.array(400)), rel=0.05)


@pytest.mark.parametrize(
    ("method", "minimums"),
    [
        ("classical", {"PSNR": 32.9}),
        ("lite", {"PSNR": 35.1, "M4": 54.7, 24: 36.37, 42: 30.71}),
    ],
)
@pytest.mark.slow
def test_quality_on_the_real_crops(official, tmp_path, method, minimums):
    rgbwfuse.fuse_dataset(CROPS, tmp_path, method)
    result = rgbwfuse.score(tmp_path, CROPS, scorer=official)
    actual = result.mean | {gain: mean["PSNR"] for gain, mean in result.by_gain.items()}
    assert all(actual[name] >= value for name, value in minimums.items()), actual


def test_fuse_needs_no_truth_and_one_pair_equals_the_set(dataset, tmp_path):
    inputs = copy_directory(dataset / "input", tmp_path / "test/input")
    run_cli("fuse", inputs.parent, "--out", tmp_path / "out", "--noise", "mipi")
    written = read_directory_files(tmp_path / "out")
    assert len(written) == 7 and b"Runtime per image" in written["readme.txt"]
    assert "valid fusion submission" in run_cli("check", tmp_path / "out", "--inputs", inputs.parent)
    pair = sorted(inputs.rglob("*001*24db*"))
    for index, (noise, same) in enumerate((("mipi", True), ("1.544,11.7", True), ("9,400", False))):
        run_cli("fuse", *pair, "--out", tmp_path / f"{index}.bin", "--noise", noise)
        assert ((tmp_path / f"{index}.bin").read_bytes() == written["rgbw_001_halfres_24db.bin"]) == same
    assert "DbinB first" in run_cli_expecting_error("fuse", *pair[::-1], "--out", tmp_path / "x.bin")
    assert "an input" in run_cli_expecting_error("fuse", *pair, "--out", pair[0], "--force")
    assert "has no weights" in run_cli_expecting_error("fuse", dataset, "--out", tmp_path / "x", "--method", "nafnet")


@pytest.mark.slow
def test_exported_lite_takes_any_size(dataset, tmp_path):
    import onnxruntime

    run_cli("export", "lite", "--out", tmp_path / "m.onnx")
    session, (frame, _) = onnxruntime.InferenceSession(tmp_path / "m.onnx"), read_typical_scene(dataset)
    for rows, columns in ((34, 50), (80, 128)):
        planes = {name: getattr(frame, name)[:rows, :columns] for name in ("bayer", "white")}
        inputs = {name: LEVELS.to_unit(plane)[None, None] for name, plane in planes.items()}
        (fused,) = session.run(["fused"], inputs | {"noise": np.float32([[12 / 959, 600 / 959**2]])})
        assert (
            np.abs(LEVELS.to_codes(fused[0, 0]).astype(int) - rgbwfuse.fuse(**planes, noise=NoiseModel(12, 600))).max()
            <= 1
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", BASELINE_NAMES)
def test_every_network_exports(name, tmp_path):
    network = build_perturbed_network(name)
    save_model(
        tmp_path / "m.safetensors", network, ModelInfo(method=name, config=network.config.model_dump(), patch=32)
    )
    assert rgbwfuse.export(tmp_path / "m.safetensors", tmp_path / "m.onnx", size=(62, 32)) < 0.25


@pytest.mark.parametrize("pattern", ["GBRG", "GRBG"])
def test_small_tiles_without_a_halo_cover_the_frame(pattern):
    class Identity(torch.nn.Module):
        halo, multiple = 0, 8

        def forward(self, bayer, white):
            assert bayer.min() > 0  # the padding too holds pixels of the frame
            return bayer

    bayer = np.random.default_rng(0).integers(100, 900, (16, 26))
    assert (NetworkFuser(Identity(), tile=8, tta=True)(RgbwFrame(bayer, bayer, make_sensor(pattern))) == bayer).all()
