import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rgbwfuse
from rgbwfuse import Cell, MosaicFrame, NetworkFuser, NoiseModel, Sensor, read_sensor
from rgbwfuse.formats.image import encode_image, read_photo
from rgbwfuse.inference.classical import interpolate_to_bayer
from rgbwfuse.networks.checkpoint import load_model
from rgbwfuse.networks.pretrained import find_pretrained_weights
from rgbwfuse.networks.registry import NETWORKS
from tests.sensor.test_layouts import CHALLENGE, QUAD, make_painted_mosaic, moves, shifts
from tests.support import (
    FAST_TRAINING_SETTINGS,
    LEVELS,
    MOSAICS,
    as_options,
    compute_raw_psnr,
    run_cli,
    run_cli_expecting_error,
)

TRACKS = ["rgbw-remosaic", "quad-remosaic"]
CUSTOM_CFA_PATTERNS = ["WRWG/BWGW/WGWR/GWBW", "RG/WB", "RRRGGG/RRRGGG/RRRGGG/GGGBBB/GGGBBB/GGGBBB"]


class IdentityNetwork(torch.nn.Module):
    multiple, halo = 2, 0

    def forward(self, bayer, white):
        return bayer


@pytest.mark.parametrize("track", TRACKS)
@pytest.mark.parametrize("kind", ["photo", "bayer", "raw", "fusion set", "remosaic set"])
def test_synth_writes_a_track_from_every_kind_of_source(track, kind, photos, dataset, mosaics, tmp_path):
    target = next(dataset.glob("GT_bayer/*/*001*"))
    rgbwfuse.view(target, tmp_path / "raw", format="dng")
    sources = {
        "photo": photos,
        "bayer": target,
        "raw": tmp_path / "raw",
        "fusion set": dataset,
        "remosaic set": mosaics,
    }
    run_cli("synth", sources[kind], "--out", tmp_path / "set", "--track", track)
    (tmp_path / "set/sensor.toml").unlink()
    summary = run_cli("check", tmp_path / "set")
    assert f"valid {track} dataset with truth" in summary and "at 0, 24, 42 dB" in summary
    dataset_index = rgbwfuse.read_dataset(tmp_path / "set")
    target, frames = (
        dataset_index.truth(dataset_index.scenes[0]),
        [dataset_index.frame(dataset_index.scenes[0], gain) for gain in dataset_index.gains],
    )
    actual = [compute_raw_psnr(interpolate_to_bayer(frame), target) for frame in frames]
    assert actual == sorted(actual, reverse=True) and actual[0] > 26


@pytest.mark.parametrize("track", TRACKS)
@pytest.mark.parametrize("kind", ["png", "bin"])
def test_truth_and_mosaic_have_equal_residual_noise_only_at_sites_of_equal_color(track, kind, tmp_path):
    sensor = read_sensor(track)
    (tmp_path / "a.png").write_bytes(encode_image(np.full((256, 256, 3), 150, np.uint8)))
    rgbwfuse.write_bin(tmp_path / "a.bin", sensor.grain.sample(np.full((256, 256), 300), np.random.default_rng(0)))
    rgbwfuse.synth(tmp_path / f"a.{kind}", tmp_path / "set", sensor=track, gains=[0])
    dataset_index = rgbwfuse.read_dataset(tmp_path / "set")
    target, mosaic = (
        dataset_index.truth(dataset_index.scenes[0]),
        dataset_index.frame(dataset_index.scenes[0], 0).mosaic,
    )
    for (row, column), shared in np.ndenumerate(sensor.cell.colours == Cell.parse(sensor.pattern).tiled(4, 4)):
        agreement = np.corrcoef(target[row::4, column::4].ravel(), mosaic[row::4, column::4].ravel())[0, 1]
        if shared:
            assert agreement == pytest.approx(1, abs=0.1)
        elif kind == "png":  # simulated residual noise has a correlation of 0.55 to 0.8
            assert 0.45 < agreement < 0.9
        else:
            assert agreement == pytest.approx(0, abs=0.1)


@given(st.sampled_from([CHALLENGE, QUAD, *map(Cell.parse, CUSTOM_CFA_PATTERNS)]), moves, shifts, st.integers(6, 20))
def test_flips_padding_and_tiles_keep_the_phase(cell, move, shift, half):
    sensor = Sensor(cell.moved(move).shifted(*shift), 64, 1023, "full")
    frame = MosaicFrame(make_painted_mosaic(sensor.cell, 2 * half, 38), sensor)
    assert sensor.task in TRACKS or str(cell) in CUSTOM_CFA_PATTERNS
    for result in (NetworkFuser(IdentityNetwork(), tta=True, tile=12)(frame), rgbwfuse.fuse(frame, method="classical")):
        assert (result == make_painted_mosaic(sensor.pattern, 2 * half, 38)).all()


@pytest.mark.parametrize("cell", [CHALLENGE.shifted(1, 2), QUAD])
def test_the_loader_keeps_the_phase(cell, tmp_path):
    sensor = Sensor(cell, 64, 1023, "full")
    slope = np.add.outer(np.arange(60), 2 * np.arange(60))
    rgbwfuse.write_bin(tmp_path / "input/a_0db.bin", make_painted_mosaic(cell, 60, 60) + slope)
    rgbwfuse.write_bin(tmp_path / "GT_bayer/a.bin", make_painted_mosaic(sensor.pattern, 60, 60) + slope)
    patches = rgbwfuse.PatchDataset(
        tmp_path, rgbwfuse.Sampling(patch=16), rgbwfuse.Augmentation(cutmix=0.5), length=30, sensor=sensor
    )
    for item in patches:
        mosaic, target = (LEVELS.to_codes(item[name][0].numpy()).astype(int) for name in ("mosaic", "truth"))
        assert (
            mosaic - make_painted_mosaic(patches.sensor.cell, 16, 16) == target - make_painted_mosaic("GBRG", 16, 16)
        ).all()


@pytest.mark.parametrize("name", [*NETWORKS, "tests.support:OwnNet"])
@pytest.mark.slow
def test_every_network_trains_on_the_task_of_its_data(name, mosaics, dataset, tmp_path):
    stills = as_options(FAST_TRAINING_SETTINGS | {"data.frames": 1})
    messages = run_cli("train", name, "--data", mosaics, "--out", tmp_path / "run", *stills, stream="stderr")
    assert "for rgbw-remosaic" in messages and load_model(tmp_path / "run", name)[1].cell == str(CHALLENGE)
    method = ["--method", name, "--weights", tmp_path / "run", "--gains", 42]
    run_cli("fuse", mosaics, "--out", tmp_path / "s.zip", *method)
    assert "valid rgbw-remosaic submission" in run_cli("check", tmp_path / "s.zip", "--inputs", mosaics, "--gains", 42)
    message = run_cli_expecting_error("fuse", dataset, "--out", tmp_path / "x.zip", *method)
    assert "model.safetensors: was trained for rgbw-remosaic, but these frames need fusion" in message


def test_the_task_comes_from_the_options_or_the_data_and_is_never_guessed(photos, mosaics, dataset, tmp_path):
    def run_training(*options):
        return run_cli(
            "train",
            "nafnet",
            "--out",
            tmp_path,
            "--force",
            *as_options(FAST_TRAINING_SETTINGS),
            *options,
            stream="stderr",
        )

    assert "for fusion" in run_training("--data", photos)
    assert "for fusion" in run_training("--data", mosaics, "--track", "fusion")
    assert "for rgbw-remosaic" in run_training("--data", photos, "--data", mosaics)
    assert "for quad-remosaic" in run_training("--data", photos, "--sensor", "quad-remosaic")
    assert "need rgbw-remosaic" in run_cli_expecting_error(
        "fuse", mosaics, "--method", tmp_path, "--out", tmp_path / "x.zip"
    )
    assert "different tasks" in run_cli_expecting_error(
        "train", "nafnet", "--data", mosaics, "--data", dataset, "--out", tmp_path / "x"
    )


@pytest.mark.parametrize("track", TRACKS)
def test_the_default_method_and_classical_beat_interpolation(track, photos, tmp_path):
    rgbwfuse.synth(photos, tmp_path / "set", sensor=track, gains=[42])
    dataset_index = rgbwfuse.read_dataset(tmp_path / "set")
    for scene in dataset_index.scenes:
        frame, target = dataset_index.frame(scene, 42), dataset_index.truth(scene)
        interpolated, classical, default = (
            compute_raw_psnr(rgbwfuse.fuse(frame, method=method), target)
            for method in (interpolate_to_bayer, "classical", None)
        )
        assert default >= classical > interpolated + 3


def test_a_remosaic_set_can_be_fused_in_binned_mode_but_not_scored_in_it(mosaics, tmp_path):
    run_cli("fuse", mosaics, "--track", "fusion", "--out", tmp_path)
    assert [rgbwfuse.read_bin(path).shape for path in tmp_path.glob("*.bin")] == [(80, 128)] * 6
    assert "records" in run_cli_expecting_error("score", tmp_path, "--truth", mosaics, "--track", "fusion")


def test_tiles_match_the_whole_mosaic(mosaics):
    dataset_index = rgbwfuse.read_dataset(mosaics)
    fuser = rgbwfuse.load_fuser(find_pretrained_weights("lite")["rgbw-remosaic"])
    frame = dataset_index.frame(dataset_index.scenes[0], 24)
    difference = NetworkFuser(fuser.network, tile=96)(frame).astype(int) - fuser(frame)
    assert np.abs(difference).max() <= 1 and np.abs(difference).mean() < 0.02


def test_the_shipped_model_removes_defective_pixels():
    sensor, rng = read_sensor("rgbw-remosaic"), np.random.default_rng(0)
    noise = rgbwfuse.read_noise("mipi").at(24)
    mosaic = noise.sample(64 + make_painted_mosaic(sensor.cell, 96, 96) // 8, rng)
    mosaic[8::17, 8::19] = 1023
    assert (
        np.abs(rgbwfuse.fuse(mosaic, sensor=sensor).astype(int) - (64 + make_painted_mosaic("GBRG", 96, 96) // 8)).max()
        < 30
    )


@pytest.mark.slow
def test_the_exported_remosaic_model_takes_any_size(mosaics, tmp_path):
    import onnxruntime

    run_cli("export", "lite", "--track", "rgbw-remosaic", "--out", tmp_path / "m.onnx")
    session, dataset_index = onnxruntime.InferenceSession(tmp_path / "m.onnx"), rgbwfuse.read_dataset(mosaics)
    for rows, columns in ((36, 52), (160, 256)):
        mosaic = dataset_index.frame(dataset_index.scenes[0], 42).mosaic[:rows, :columns]
        inputs = {"mosaic": LEVELS.to_unit(mosaic)[None, None], "noise": np.float32([[12 / 959, 600 / 959**2]])}
        expected = rgbwfuse.fuse(mosaic, sensor="rgbw-remosaic", noise=NoiseModel(12, 600))
        assert np.abs(LEVELS.to_codes(session.run(None, inputs)[0][0, 0]).astype(int) - expected).max() <= 1


def test_the_awkward_raws_are_viewed_as_they_should_look(shared, tmp_path):
    for name in ("chart-quad", "chart-bayer", "baseline-exposure"):
        run_cli("view", shared / f"awkward/{name}.dng", "--out", tmp_path)
    quad, bayer = (read_photo(tmp_path / f"chart-{name}.png").astype(int) for name in ("quad", "bayer"))
    assert quad.shape == bayer.shape and np.median(np.abs(quad - bayer)) <= 1
    assert read_photo(tmp_path / "baseline-exposure.png")[40, 8].mean() == pytest.approx(122, abs=2)


@pytest.mark.parametrize(
    ("method", "minimums"), [("classical", {"PSNR": 32, 0: 34.8}), ("lite", {"PSNR": 34.55, "M4": 58.8})]
)
@pytest.mark.slow
def test_quality_on_the_real_mosaics(official, tmp_path, method, minimums):
    rgbwfuse.fuse_dataset(MOSAICS, tmp_path, method)
    result = rgbwfuse.score(tmp_path, MOSAICS, scorer=official)
    actual = result.mean | {gain: mean["PSNR"] for gain, mean in result.by_gain.items()}
    assert all(actual[name] >= value for name, value in minimums.items()), actual
