"""Invalid input and input over a limit are rejected."""

import io
import os
import resource
import shutil
import zipfile

import numpy as np
import pytest
import torch

import rgbwfuse
from rgbwfuse.datasets.naming import match_scenes
from rgbwfuse.estimation.cfa_detection import check_pair, is_mosaic
from rgbwfuse.formats.image import encode_image
from rgbwfuse.formats.tensors import write_tensors
from rgbwfuse.networks import checkpoint, nafnet
from rgbwfuse.storage import archives
from tests.support import (
    CROPS,
    LEVELS,
    MOSAICS,
    copy_directory,
    make_sensor,
    make_synthetic_pair,
    read_directory_files,
    run_cli,
    run_cli_expecting_error,
    run_cli_subprocess,
)


def test_separately_synthesized_datasets_differ_in_noise_profiles_and_names(tmp_path):
    outputs = []
    for gray in (120, 121):
        (tmp_path / f"{gray}.png").write_bytes(encode_image(np.full((128, 128, 3), gray, np.uint8)))
        rgbwfuse.synth(tmp_path / f"{gray}.png", tmp_path / str(gray))
        synthesized = rgbwfuse.read_dataset(tmp_path / str(gray))
        (scene,) = synthesized.scenes
        outputs.append(
            (synthesized.frame(scene, 42).bayer - synthesized.truth(scene).astype(float), scene.profile(), scene.name)
        )
    (first, *first_metadata), (second, *second_metadata) = outputs
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.06
    assert first_metadata[0] != second_metadata[0] and not match_scenes(first_metadata[1:], second_metadata[1:])


def test_other_weights_never_give_lpips_or_m4(seeded_alexnet, dataset, submission, tmp_path):
    weights = ["--lpips-weights", seeded_alexnet]
    table = run_cli("score", submission, "--truth", dataset, "--gains", 24, *weights)
    assert table.split()[:6] == ["frames", "PSNR", "SSIM", "LPIPS-unofficial", "KLD", "M4-unofficial"]
    assert "not the official AlexNet" in run_cli_expecting_error(
        "bundle", dataset, "--out", tmp_path / "b.zip", *weights
    )


@pytest.mark.parametrize(
    ("name", "scene", "pairs"),
    [
        ("valid_001", "train_001", False),
        ("garden_1", "kitchen_1", False),
        ("quad_001_fullres", "rgbw_001_fullres", False),
        ("Train-1", "train_001", True),
        ("001", "rgbw_001_halfres", True),
        ("rgbw_001_halfres_ours", "rgbw_001_halfres", True),
    ],
)
def test_only_spellings_of_one_scene_pair(name, scene, pairs):
    assert match_scenes([name], [scene]) == ({name: scene} if pairs else {})


def test_frames_of_other_scenes_are_named(dataset, submission, tmp_path):
    for path in copy_directory(submission, tmp_path / "s").glob("*.bin"):
        path.rename(path.with_name(path.name.replace("rgbw", "valid")))
    assert "such as valid_001_halfres_24db.bin" in run_cli_expecting_error("check", tmp_path / "s", "--inputs", dataset)


def test_swapped_planes_are_rejected(dataset, tmp_path):
    swapped = copy_directory(dataset, tmp_path / "set")
    for bayer in swapped.rglob("*DbinB.bin"):
        white = bayer.with_name(bayer.name.replace("DbinB", "DbinC"))
        shutil.copy(bayer, tmp_path / "B.bin")
        shutil.copy(white, tmp_path / "C.bin")
        shutil.copy(white, bayer)
        shutil.copy(tmp_path / "B.bin", white)
    assert "are swapped" in run_cli_expecting_error(
        "fuse", tmp_path / "C.bin", tmp_path / "B.bin", "--out", tmp_path / "x.bin"
    )
    assert "not a white frame" in run_cli_expecting_error(
        "fuse", tmp_path / "B.bin", tmp_path / "B.bin", "--out", tmp_path / "x.bin"
    )
    for command in (["fuse", swapped], ["train", "nafnet", "--data", swapped]):
        assert "are swapped" in run_cli_expecting_error(*command, "--out", tmp_path / "out")


def test_no_real_crop_is_mistaken_and_most_swaps_are_caught(shared):
    crops, mosaics, swap_count, mosaic_count = rgbwfuse.read_dataset(CROPS), rgbwfuse.read_dataset(MOSAICS), 0, 0
    for crop, scene in zip(crops.scenes, mosaics.scenes, strict=True):
        assert not is_mosaic(mosaics.truth(scene))
        for gain in (24, 42):
            mosaic_count += is_mosaic(mosaics.frame(scene, gain).mosaic)
            frame = crops.frame(crop, gain)
            try:
                check_pair(frame.white, frame.bayer, frame.sensor)
            except rgbwfuse.RgbwError:
                swap_count += 1
    assert swap_count >= 60 and mosaic_count >= 60, "all but the darkest at 42 dB"


def test_values_in_other_units_are_rejected(tmp_path):
    bayer, white = make_synthetic_pair(34, 50)
    unit, noise = LEVELS.to_unit(bayer), rgbwfuse.read_noise("mipi").at(24)
    for call, cause in (
        (lambda: rgbwfuse.fuse(bayer, white, lambda frame: unit), "0..1"),
        (lambda: rgbwfuse.write_bin(tmp_path / "a.bin", unit), "0..1"),
        (lambda: noise.sample_tensor(torch.tensor(unit), torch.Generator()), "0..1"),
        (lambda: noise.sample(unit, np.random.default_rng()), "0..1"),
        (lambda: rgbwfuse.write_bin(tmp_path / "a.bin", bayer * 4), "far over the white level 1023"),
        (lambda: rgbwfuse.write_bin(tmp_path / "a.bin", bayer * 4.0), "far over the white level 1023"),
    ):
        with pytest.raises(rgbwfuse.RgbwError, match=cause):
            call()
    assert not read_directory_files(tmp_path)
    rgbwfuse.write_bin(tmp_path / "dark.bin", np.eye(4), make_sensor(black=0))


def make_zip(members):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return stream.getvalue()


@pytest.mark.slow
def test_a_submission_of_many_zips_is_listed_as_broken_in_any_console(dataset, submission, tmp_path):
    (tmp_path / "many.zip").write_bytes(make_zip({f"{index}.zip": make_zip({"a.bin": ""}) for index in range(1100)}))
    submissions = copy_directory(submission, tmp_path / "北京队"), tmp_path / "many.zip"
    process = run_cli_subprocess(
        *("rank", *submissions, "--truth", dataset, "--out", tmp_path / "out", "--no-report", "--lpips", "none"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)),
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        errors="replace",
    )
    assert process.returncode == 0, process.stderr
    assert "1,100 zips inside it is over the limit" in (tmp_path / "out/leaderboard.csv").read_text("utf-8")


def test_the_limits_count_inner_zips_together(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_ZIP_MEMBERS", 100)
    inner = make_zip({f"{index}.txt": "" for index in range(60)})
    (tmp_path / "s.zip").write_bytes(make_zip({f"{index}.zip": inner for index in range(4)}))
    assert "members in all is over the limit" in run_cli_expecting_error(
        "check", tmp_path / "s.zip", "--inputs", dataset
    )


def test_a_checkpoints_claims_cost_no_memory_or_time(tmp_path, monkeypatch):
    network, widths = rgbwfuse.build_network("nafnet"), []
    info = checkpoint.ModelInfo(method="nafnet", config=network.config.model_dump(), patch=2048)
    checkpoint.save_model(tmp_path / "wide.safetensors", network, info)
    monkeypatch.setattr(nafnet.NafNet, "restore", lambda self, bayer, white: widths.append(bayer.shape[-1]) or bayer)
    rgbwfuse.fuse(*make_synthetic_pair(128, 128), tmp_path / "wide.safetensors")
    assert max(widths) == 128
    deep = {"modules": 16, "depths": [64] * 6, "middle": 64}
    write_tensors(tmp_path / "deep.safetensors", {}, {"format": 1, "method": "fcpan", "config": deep})
    monkeypatch.setattr(checkpoint, "build_network", None)
    with pytest.raises(rgbwfuse.RgbwError, match="lacks most"):
        rgbwfuse.load_fuser(tmp_path / "deep.safetensors")
