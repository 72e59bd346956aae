import importlib.util
import json
import warnings

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from skimage import data
from skimage.metrics import structural_similarity

import rgbwfuse
from rgbwfuse.formats.image import encode_image
from rgbwfuse.metrics import lpips
from rgbwfuse.metrics.definitions import FLICKER, LPIPS, M4, PSNR, find_metric
from rgbwfuse.metrics.psnr import compute_psnr
from rgbwfuse.metrics.scores import Scores, compute_mean_scores
from rgbwfuse.metrics.ssim import compute_batch_ssim, compute_ssim
from tests.support import (
    CROPS,
    PROFILE,
    assert_scores,
    make_sensor,
    make_synthetic_pair,
    run_cli,
    run_cli_expecting_error,
)

FORMULA = {
    "GBRG": {"PSNR": 32.985176, "SSIM": 0.991334, "KLD": 0.209232, "LPIPS": 0.007740, "M4": 56.267001},
    "RGGB": {"PSNR": 33.323204, "SSIM": 0.990485, "KLD": 0.209232, "LPIPS": 0.010145, "M4": 56.700363},
}
TID2013 = {
    "PSNR": [21.11363, 20.98719, 27.01385, 23.30025, 21.61864],
    "SSIM": [0.69974, 0.99776, 0.99891, 0.96709, 0.65216],
    "LPIPS": [0.72370, 0.25716, 0.05079, 0.05205, 0.42532],
}


def make_flat_image(*color):
    return np.full((32, 32, 3), color, np.uint8)


def make_noisy_pair(height=150, width=230):
    truth = np.ascontiguousarray(data.astronaut()[:height, :width])
    return (truth + np.random.default_rng(0).normal(0, 12, truth.shape)).clip(0, 255).astype(np.uint8), truth


@pytest.mark.parametrize("pattern", FORMULA)
def test_the_formula_case_without_lpips(pattern):
    actual = rgbwfuse.Scorer("none").score(*make_synthetic_pair(), PROFILE, make_sensor(pattern)).as_dict()
    assert list(actual) == ["PSNR", "SSIM", "KLD"]
    assert_scores(actual, {name: FORMULA[pattern][name] for name in actual})


@pytest.mark.parametrize("pattern", FORMULA)
def test_the_formula_case_with_alexnet_even_under_autocast(official, pattern):
    with torch.autocast("cpu"):
        assert_scores(official.score(*make_synthetic_pair(), PROFILE, make_sensor(pattern)).as_dict(), FORMULA[pattern])


@pytest.mark.slow
def test_real_crops_match_the_official_scores(shared, official):
    expected = json.loads((shared / "conformance/noisy_fusion_crops.json").read_text())
    result = rgbwfuse.score(CROPS / "input", CROPS, scorer=official)
    assert len(result.frames) == len(expected["frames"]) == 70
    for row in result.frames:
        assert_scores(row, expected["frames"][f"{row['scene']}_{row['gain']}db"])
    assert_scores(result.mean, expected["mean"])


@pytest.mark.slow
def test_a_full_frame_matches_the_reference_scorer(shared, official, old_weight_files, tmp_path):
    modules = {}
    for name in ("plain_scorer", "make_full_frames"):
        spec = importlib.util.spec_from_file_location(name, shared / f"reference/{name}.py")
        spec.loader.exec_module(modules.setdefault(name, importlib.util.module_from_spec(spec)))
    modules["make_full_frames"].main(tmp_path, 1)
    reference, (scene,) = modules["plain_scorer"], rgbwfuse.read_dataset(tmp_path / "dataset").scenes
    frames = reference.read_bin(scene.colour[42].label), reference.read_bin(scene.truth.label)
    actual = rgbwfuse.score(tmp_path / "platform/res", tmp_path / "platform/ref", scorer=official, gains=[42])
    assert_scores(actual.mean, reference.score(*frames, reference.read_info(scene.info.label)))


def test_compare_gives_the_tid2013_values(shared, official):
    directory = shared / "conformance/tid2013"
    rows = rgbwfuse.compare(directory / "distorted", directory / "reference", scorer=official).frames
    assert len(rows) == 5
    for index, row in enumerate(rows):
        assert_scores(row, {name: values[index] for name, values in TID2013.items()})


def test_means_are_over_frames():
    rows = [Scores(20, 0.5, 0.5, 0.5).as_dict(), Scores(40, 1, 0, 0).as_dict()]
    assert compute_mean_scores(rows)["PSNR"] == 30
    assert compute_mean_scores(rows)["M4"] == 45


def test_psnr_of_flat_images():
    assert compute_psnr(make_flat_image(0, 0, 0), make_flat_image(0, 0, 0)) == 80
    assert compute_psnr(make_flat_image(0, 0, 0), make_flat_image(51, 51, 51)) == pytest.approx(-10 * np.log10(0.04))


def test_ssim_is_on_luma_and_ignores_autocast():
    assert compute_ssim(make_flat_image(200, 100, 100), make_flat_image(100, 151, 100)) == pytest.approx(1, abs=1e-9)
    assert compute_ssim(make_flat_image(100, 100, 100), make_flat_image(110, 110, 110)) == pytest.approx(
        0.995476, abs=1e-6
    )
    pair = make_noisy_pair()
    reference = compute_ssim(*pair)
    with torch.autocast("cpu"):
        assert compute_ssim(*pair) == reference < compute_ssim(pair[0], pair[0]) <= 1
    tensors = [torch.tensor(image / np.float32(255)).permute(2, 0, 1)[None] for image in pair]
    assert compute_batch_ssim(*tensors).item() == pytest.approx(reference, abs=3e-3)


@pytest.mark.parametrize("backbone", ["alex", "vgg"])
def test_tiled_lpips_equals_the_lpips_package(backbone, old_weight_files, monkeypatch, tmp_path):
    import lpips as package

    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        reference_network = package.LPIPS(net=backbone, pnet_rand=True, verbose=False)
    torch.save(
        {"features." + name.partition(".")[2]: value for name, value in reference_network.net.state_dict().items()},
        tmp_path / "w.pth",
    )
    monkeypatch.setitem(lpips._TILE_SIZE_AND_HALO, backbone, (160, lpips._TILE_SIZE_AND_HALO[backbone][1]))
    pair = make_noisy_pair(*((330, 470) if backbone == "alex" else (40, 470)))
    with torch.no_grad():
        expected = reference_network(
            *(torch.tensor(image / np.float32(255)).permute(2, 0, 1)[None] for image in pair), normalize=True
        )
    for seed in (1, 2):
        torch.manual_seed(seed)
        actual = rgbwfuse.compare_pictures(*pair, scorer=rgbwfuse.Scorer(backbone, tmp_path / "w.pth"))
        assert actual["LPIPS-unofficial"] == pytest.approx(expected.item(), rel=1e-4)
    assert list(Scores(30, 1, 0, 0, "vgg").as_dict()) == ["PSNR", "SSIM", "LPIPS-VGG", "KLD", "M4-VGG"]


def test_a_backbone_with_a_missing_key_is_rejected(seeded_alexnet, tmp_path):
    tensors = load_file(seeded_alexnet)
    del tensors["features.8.bias"]
    save_file(tensors, tmp_path / "short.safetensors")
    with pytest.raises(rgbwfuse.RgbwError, match=r"short\.safetensors: lacks features\.8\.bias"):
        rgbwfuse.Scorer(lpips_weights=tmp_path / "short.safetensors")


def test_compare_labels_other_conventions(tmp_path, real_alexnet):
    pair = make_noisy_pair()
    for directory, name, image in zip("ab", ("X.png", "x.PNG"), pair, strict=True):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / name).write_bytes(encode_image(image))
    reference = json.loads(run_cli("compare", tmp_path / "a", tmp_path / "b", "--json"))
    run_cli("compare", tmp_path / "a", tmp_path / "b", "--ssim", "skimage", "--lpips-star", "--out", tmp_path / "out")
    expected = {
        "PSNR": reference["PSNR"],
        "SSIM-skimage": structural_similarity(*pair, channel_axis=2),
        "LPIPS*": 1000 * reference["LPIPS"],
    }
    assert json.loads((tmp_path / "out/scores.json").read_text()) == pytest.approx(expected)
    (tmp_path / "b/y.png").write_bytes(encode_image(pair[0]))
    assert "y.png: has no result" in run_cli_expecting_error("compare", tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize(
    ("column", "expected"),
    [("PSNR 24 dB", PSNR), ("M4-VGG low", M4), ("LPIPS*", LPIPS), ("Flicker", FLICKER), ("M40", None), ("", None)],
)
def test_a_column_name_identifies_its_metric(column, expected):
    assert find_metric(column) == expected
