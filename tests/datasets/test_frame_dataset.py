"""`FrameDataset`: a dataset's whole frames for a `DataLoader`."""

import shutil
from dataclasses import replace

import pytest
import torch
from torch.utils.data import DataLoader

import rgbwfuse
from rgbwfuse import FrameDataset, RgbwError
from tests.support import LEVELS, copy_directory, make_sensor, write_zip


def test_an_item_is_the_normalized_recorded_frame(dataset, submission):
    frames, listing = FrameDataset(dataset), rgbwfuse.read_dataset(dataset)
    scene, item = listing.scenes[1], frames[3]
    frame = listing.frame(scene, 42)
    for name, expected in {"bayer": frame.bayer, "white": frame.white, "truth": listing.truth(scene)}.items():
        assert (LEVELS.to_codes(item[name][0].numpy()) == expected).all()
    assert item["ccm"].tolist() == scene.profile().ccm.tolist()
    assert item["gain_db"] == 42
    torch.testing.assert_close(item["noise"], rgbwfuse.noise_tensor(42)[0], rtol=0.3, atol=0)
    assert {item["name"] for item in frames} == {path.name for path in submission.glob("*.bin")}


@pytest.mark.parametrize("data_fixture", ["dataset", "mosaics"])
def test_a_batch_has_the_keys_of_a_patch(data_fixture, request, tmp_path):
    directory = request.getfixturevalue(data_fixture)
    batch = next(iter(DataLoader(FrameDataset(write_zip(directory, tmp_path / "a.zip"), [24]), batch_size=3)))
    patch = rgbwfuse.PatchDataset(directory, rgbwfuse.Sampling(patch=32))[0]
    assert batch.keys() - patch.keys() == {"name", "gain_db"}
    assert all((batch[key].dtype, batch[key].ndim) == (value.dtype, value.ndim + 1) for key, value in patch.items())
    torch.testing.assert_close(batch["grain"][0], patch["grain"])


def test_another_pattern_is_shifted_to_gbrg(dataset, tmp_path):
    (copy_directory(dataset, tmp_path / "rggb") / "sensor.toml").unlink()
    sensor = replace(make_sensor("RGGB"), skip_cfa_check=True)
    item, expected = FrameDataset(tmp_path / "rggb", sensor=sensor)[0], FrameDataset(dataset)[0]
    assert item["bayer"].equal(expected["bayer"][:, 1:-1])
    assert item["truth"].equal(expected["truth"][:, 1:-1])


def test_a_calibrated_sensor_gives_the_noise(dataset):
    sensor = replace(make_sensor(), noise=rgbwfuse.read_noise("mipi-binned"))
    torch.testing.assert_close(FrameDataset(dataset, sensor=sensor)[0]["noise"], rgbwfuse.noise_tensor(24)[0] / 2)


def test_inputs_need_no_ground_truth(dataset, tmp_path):
    shutil.rmtree(copy_directory(dataset, tmp_path / "inputs") / "GT_bayer")
    assert "truth" not in FrameDataset(tmp_path / "inputs")[0]


def test_a_dataset_without_inputs_is_rejected(dataset):
    with pytest.raises(RgbwError, match="GT_bayer: holds no input frames"):
        FrameDataset(dataset / "GT_bayer")


def test_an_absent_gain_is_rejected(dataset):
    with pytest.raises(RgbwError, match="30"):
        FrameDataset(dataset, [24, 30])
