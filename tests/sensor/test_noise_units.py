"""Noise keeps its meaning across levels and file formats."""

import json
import tomllib

import numpy as np
import pytest

import rgbwfuse
from rgbwfuse import NoiseModel, NoiseProfile, RawLevels, RgbwError, Sensor
from rgbwfuse.formats.image import encode_image
from rgbwfuse.formats.noise_json import encode_noise

LEVELS_12_BIT = RawLevels(256, 4095)
ROW_NOISE = NoiseProfile({24: NoiseModel(2, 40, row=9)}, LEVELS_12_BIT, "single")
SENSOR_TEXT = 'cell = "RG/GB"\nblack = 256\nwhite = 4095\n[[noise]]\ngain = 24\nshot = 2\nread = 40\n'


def test_a_patchs_noise_holds_for_both_frames_and_for_add_noise(tmp_path):
    (tmp_path / "gray.png").write_bytes(encode_image(np.full((256, 256, 3), 128, np.uint8)))
    sampling = rgbwfuse.Sampling(patch=96, zoom=(1, 1))
    for item in rgbwfuse.PatchDataset(tmp_path, sampling, rgbwfuse.Augmentation(no_grain=1), length=6):
        resampled = rgbwfuse.add_noise(item["truth"][None], item["noise"][None])[0]
        shot, read = item["noise"].tolist()
        for frame in (item["bayer"], item["white"], resampled):
            plane = frame[0, ::2, ::2]
            assert plane.var().item() == pytest.approx(shot * plane.mean().item() + read, rel=0.2)


def test_a_profile_converts_models_of_other_levels():
    profile = NoiseProfile({24: rgbwfuse.read_noise("mipi").at(24)}, LEVELS_12_BIT)
    assert profile.at(24).read == pytest.approx(187.5, abs=0.05)


def test_a_profile_keeps_a_model_without_levels():
    assert NoiseProfile({24: NoiseModel(2, 40)}, LEVELS_12_BIT).at(24) == NoiseModel(2, 40)


def test_a_difference_converts_a_model_of_other_levels():
    model = rgbwfuse.read_noise("mipi").at(24)
    assert model.times(3).beyond(model.in_codes_of(LEVELS_12_BIT)).read == pytest.approx(2 * model.read)


@pytest.mark.parametrize(("source", "expected_format"), [(ROW_NOISE, 2), ("mipi", 2), ("mipi-binned", 1)])
def test_a_noise_file_keeps_the_whole_profile(source, expected_format, tmp_path):
    profile = rgbwfuse.read_noise(source)
    (tmp_path / "noise.json").write_text(text := encode_noise(profile))
    assert rgbwfuse.read_noise(tmp_path / "noise.json") == profile
    assert json.loads(text)["format"] == expected_format


def test_read_noise_that_is_all_row_noise_is_read_back(tmp_path):
    profile = NoiseProfile({read: NoiseModel(1, read, row=read) for read in range(1, 20)}, LEVELS_12_BIT)
    (tmp_path / "noise.json").write_text(encode_noise(profile))
    rgbwfuse.write_sensor(tmp_path / "s.toml", Sensor("RG/GB", 256, 4095, noise=profile))
    assert rgbwfuse.read_noise(tmp_path / "noise.json") == rgbwfuse.read_sensor(tmp_path / "s.toml").noise == profile


@pytest.mark.parametrize("row_std", [2.001, 1e200])
def test_row_noise_above_the_read_noise_is_rejected(row_std, tmp_path):
    (tmp_path / "noise.json").write_text(json.dumps({"24": {"shot": 1, "read": 4, "row_std": row_std}}))
    with pytest.raises(RgbwError, match=r"noise\.json: row noise is a part of read noise"):
        rgbwfuse.read_noise(tmp_path / "noise.json")


def test_both_files_name_the_standard_deviation(tmp_path):
    rgbwfuse.write_sensor(tmp_path / "s.toml", Sensor("RG/GB", 256, 4095, noise=ROW_NOISE))
    table = tomllib.loads((tmp_path / "s.toml").read_text())
    assert (table["format"], table["noise"]) == (3, [{"gain": 24, "shot": 2, "read": 40, "row_std": 3}])
    assert json.loads(encode_noise(ROW_NOISE))["gains"] == {"24": {"shot": 2, "read": 40, "row_std": 3}}


@pytest.mark.parametrize("key", ["row_std", "row"])
def test_a_sensor_files_standard_deviation_becomes_a_variance(key, tmp_path):
    (tmp_path / "s.toml").write_text(f"{SENSOR_TEXT}{key} = 3")
    assert rgbwfuse.read_sensor(tmp_path / "s.toml").noise == ROW_NOISE


def test_a_sensor_file_cannot_have_both_keys(tmp_path):
    (tmp_path / "s.toml").write_text(f"{SENSOR_TEXT}row_std = 3\nrow = 9")
    with pytest.raises(RgbwError, match=r"noise\.0\.row"):
        rgbwfuse.read_sensor(tmp_path / "s.toml")
