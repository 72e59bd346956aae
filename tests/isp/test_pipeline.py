import cv2
import numpy as np
import pytest
import torch
from torch.nn import functional as F

import rgbwfuse
from rgbwfuse import BayerPattern
from rgbwfuse.formats.image import read_photo
from rgbwfuse.isp import pipeline
from rgbwfuse.runtime.device import CPU
from tests.support import (
    CROPS,
    PROFILE,
    copy_directory,
    make_synthetic_pair,
    read_directory_files,
    run_cli,
    run_cli_expecting_error,
)

CLASSICAL = ["bilinear", "malvar", "menon"]


@pytest.mark.parametrize("name", CLASSICAL)
@pytest.mark.parametrize("pattern", list(BayerPattern))
def test_classical_demosaics_preserve_flat_colors(name, pattern):
    for color in ([1.0, 1.0, 1.0], [0.2, 0.5, 0.9]):
        mosaic = torch.tensor(pattern.mosaic(np.broadcast_to(np.float32(color), (6, 8, 3))))
        rgb = pipeline.build_demosaic(name, pattern, CPU)(mosaic[None, None])[0].permute(1, 2, 0)
        assert (rgb - torch.tensor(color)).abs().max() < 1e-6


def test_the_demosaics_rank_as_published():
    from skimage import data

    truth = torch.tensor(data.astronaut()[100:228, 150:278] / np.float32(255))
    mosaic = torch.tensor(BayerPattern.RGGB.mosaic(truth.numpy()))[None, None]
    errors = [
        F.mse_loss(pipeline.build_demosaic(name, BayerPattern.RGGB, CPU)(mosaic)[0].permute(1, 2, 0), truth)
        for name in [*CLASSICAL, "net"]
    ]
    assert errors == sorted(errors, reverse=True)


@pytest.mark.parametrize(("name", "pattern"), [*(("net", pattern) for pattern in BayerPattern), ("menon", "GBRG")])
def test_tiles_give_the_whole_frame(monkeypatch, name, pattern):
    frame = make_synthetic_pair(130, 198)[0]
    whole = rgbwfuse.render(frame, PROFILE, pattern, demosaic=name)
    monkeypatch.setattr(pipeline, "TILE_SIZE", 72)
    difference = np.abs(rgbwfuse.render(frame, PROFILE, pattern, demosaic=name).astype(int) - whole)
    assert difference.max() <= 1 and difference.mean() < 1e-3


@pytest.mark.parametrize("name", ["net", *CLASSICAL])
def test_the_isp_is_batched_and_differentiable_through_black_and_white(name):
    mosaic = (torch.rand(2, 1, 16, 16, generator=torch.Generator().manual_seed(0)) * 1.4 - 0.2).requires_grad_()
    gains, ccm = torch.tensor([[1.5, 1, 2], [1, 1, 1]]), torch.tensor(PROFILE.ccm)
    batch = rgbwfuse.develop(mosaic, gains, ccm, demosaic=name)
    assert torch.allclose(batch[1:], rgbwfuse.develop(mosaic[1:], gains[1], ccm, demosaic=name), atol=1e-3)
    batch.sum().backward()
    assert mosaic.grad.isfinite().all() and mosaic.grad.abs().sum() > 0


def test_renders_match_the_official_isp(shared):
    crops, images = rgbwfuse.read_dataset(CROPS), list((shared / "conformance").glob("rgbw_*_truth.png"))
    assert len(images) == 2
    for path in images:
        scene = next(scene for scene in crops.scenes if scene.name[:8] == path.name[:8])
        difference = np.abs(rgbwfuse.render(crops.truth(scene), scene.profile()).astype(int) - read_photo(path))
        assert difference.max() <= 1 and difference.mean() < 1e-3


def test_view_finds_each_xml_and_renders_white_in_grayscale(dataset, tmp_path):
    run_cli("view", dataset, "--out", tmp_path / "all", "--demosaic", "bilinear")
    assert len(read_directory_files(tmp_path / "all")) == 15
    assert cv2.imread(str(tmp_path / "all/rgbw_001_halfres_24db_DbinC.png"), cv2.IMREAD_UNCHANGED).ndim == 2
    parsed_dataset = rgbwfuse.read_dataset(dataset)
    scene = parsed_dataset.scenes[1]
    run_cli("view", scene.truth, "--out", tmp_path / "one")
    assert (
        read_photo(tmp_path / "one/rgbw_002_halfres.png")
        == rgbwfuse.render(parsed_dataset.truth(scene), scene.profile())
    ).all()
    assert "--force" in run_cli_expecting_error("view", scene.truth, "--out", tmp_path / "one")


def test_view_reads_color_profiles_from_a_dataset(dataset, submission, tmp_path):
    frames = copy_directory(submission, tmp_path / "frames")
    assert "no XML for scene rgbw_001_halfres" in run_cli_expecting_error(
        "view", frames, "--out", tmp_path / "out", "--info", frames
    )
    run_cli("view", frames, "--out", tmp_path / "out", "--info", dataset, "--format", "dng")
    run_cli("view", tmp_path / "out", "--out", tmp_path / "png", "--demosaic", "malvar")
    assert len(read_directory_files(tmp_path / "png")) == 6
    assert "is an input" in run_cli_expecting_error(
        "view", tmp_path / "out", "--out", tmp_path / "out", "--format", "dng", "--force"
    )
