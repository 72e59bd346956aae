"""Related sources go to one split, and each held-out scene is published at one gain."""

import csv
import shutil
from collections import Counter, defaultdict
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage import data

import rgbwfuse
from rgbwfuse.challenge import duplicates
from rgbwfuse.challenge.assignment import assign_sources
from rgbwfuse.challenge.fingerprint import compute_fingerprint
from rgbwfuse.challenge.grouping import group_sources
from rgbwfuse.simulation.sources import Source, find_sources
from tests.support import copy_directory, read_directory_files, run_cli, run_cli_expecting_error


def make_texture(seed, height=96, width=128):
    """Return an RGB image with structure at several scales, unrelated to that of any other seed."""
    rng = np.random.default_rng(seed)
    layers = [cv2.resize(rng.normal(size=(size, size, 3)), (width, height), interpolation=2) for size in (5, 12, 30)]
    return (128 + 25 * sum(layers)).clip(0, 255).astype(np.uint8)


def write_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    parameters = [cv2.IMWRITE_JPEG_QUALITY, 50] if path.suffix == ".jpg" else []
    assert cv2.imwrite(str(path), np.ascontiguousarray(image[..., ::-1]), parameters)


def write_textures(directory, count):
    for index in range(count):
        write_image(directory / f"{index}.png", make_texture(index))
    return directory


def write_dng(path, image):
    linear = (image / 255) ** 2.2 * (0.5, 0.9, 0.6)
    path.parent.mkdir(parents=True, exist_ok=True)
    bayer = (64 + 900 * rgbwfuse.BayerPattern.GBRG.mosaic(linear)).astype(np.uint16)
    rgbwfuse.write_dng(path, bayer, rgbwfuse.ColorProfile())


def write_secret(directory, value=0):
    path = directory / f"secret{value}.txt"
    path.write_text(f"{value:064x}")
    return path


def list_groups(directory, **options):
    """Return the sorted file names of each group that has more than one source."""
    groups = group_sources(find_sources([directory], None), **options)
    return sorted(sorted(Path(source.label).name for source in group) for group in groups if len(group) > 1)


def read_published_scenes(challenge):
    """Return the split and the gains of each source, as the published directories have them."""
    with (challenge / "organiser/sources.csv").open(newline="") as stream:
        sources = {row["scene"]: Path(row["source"]) for row in csv.DictReader(stream)}
    return {
        sources[scene.name]: (split, tuple(sorted(scene.colour)))
        for split in ("train", "valid", "test")
        for scene in rgbwfuse.read_dataset(challenge / split).scenes
    }


@pytest.mark.parametrize("secret_value", range(3))
def test_equal_pixels_in_two_formats_share_a_split_and_a_gain(secret_value, tmp_path):
    for index in range(4):
        write_image(tmp_path / f"photos/{index}_a.png", make_texture(index))
        write_image(tmp_path / f"photos/{index}_b.tif", make_texture(index))
    options = ["--split", "50,25,25", "--secret", write_secret(tmp_path, secret_value)]
    run_cli("synth", tmp_path / "photos", "--out", tmp_path / "out", *options)
    published = read_published_scenes(tmp_path / "out")
    assert len({(path.name[0], *placement) for path, placement in published.items()}) == 4
    assert Counter(split for split, _ in published.values()) == {"train": 4, "valid": 2, "test": 2}


def test_byte_identical_files_share_a_split(tmp_path):
    photos = write_textures(tmp_path / "photos", 3)
    shutil.copy(photos / "1.png", photos / "copy.png")
    rgbwfuse.synth(photos, tmp_path / "out", split=(1, 1, 1))
    published = read_published_scenes(tmp_path / "out")
    assert published[photos / "copy.png"] == published[photos / "1.png"] == ("train", (24, 42))


EDITS = {
    "re-encoded": lambda image: image,
    "resized": lambda image: cv2.resize(image, None, fx=0.4, fy=0.4, interpolation=cv2.INTER_AREA),
    "stretched": lambda image: cv2.resize(image, (300, 150), interpolation=cv2.INTER_AREA),
    "cropped": lambda image: image[30:, 15:-35],
    "brighter": lambda image: (image * 1.5).clip(0, 255).astype(np.uint8),
    "darker": lambda image: (255 * (image / 255) ** 1.6 * 0.5).astype(np.uint8),
    "mirrored crop": lambda image: image[40:, :60:-1],
    "rotated": np.rot90,
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_copy_is_grouped_with_its_original_only(edit, tmp_path):
    for name in ("astronaut", "coffee", "chelsea", "rocket"):
        image = getattr(data, name)()[:300, :400]
        write_image(tmp_path / f"{name}.png", image)
        write_image(tmp_path / f"{name}_edit.jpg", EDITS[edit](image))
    assert list_groups(tmp_path) == [[path.name, f"{path.stem}_edit.jpg"] for path in sorted(tmp_path.glob("*.png"))]


def test_a_raw_is_grouped_with_its_jpeg_by_stem_or_by_pixels(tmp_path):
    write_dng(tmp_path / "raw/IMG_1.dng", make_texture(0))
    write_image(tmp_path / "jpeg/img_1.jpg", make_texture(1))
    write_dng(tmp_path / "raw/IMG_2.dng", data.coffee())
    write_image(tmp_path / "jpeg/breakfast.jpg", data.coffee()[8:-8, 8:-8])
    assert list_groups(tmp_path) == [["IMG_1.dng", "img_1.jpg"], ["IMG_2.dng", "breakfast.jpg"]]


def test_equal_stems_in_different_directories_are_unrelated(tmp_path):
    write_image(tmp_path / "monday/1.jpg", make_texture(0))
    write_image(tmp_path / "tuesday/1.jpg", make_texture(1))
    assert list_groups(tmp_path) == []


def test_frames_are_grouped_by_the_clip_in_their_names(tmp_path):
    names = [["run_frame1.png", "run_frame9.png"], ["walk_frame1.png", "walk_frame2.png"]]
    for seed, name in enumerate([*names[0], *names[1], "still1.png", "still2.png"]):
        write_image(tmp_path / name, make_texture(seed))
    assert list_groups(tmp_path) == names


def test_frames_are_grouped_by_the_clip_in_a_manifest(tmp_path):
    write_textures(tmp_path, 4)
    (tmp_path / "frames.csv").write_text("path,clip\n0.png,walk\n1.png,run\n2.png,walk\n")
    assert list_groups(tmp_path) == [["0.png", "2.png"]]


def test_dataset_scenes_are_grouped_by_the_clip_in_a_manifest(dataset, tmp_path):
    directory = copy_directory(dataset, tmp_path / "dataset")
    scenes = rgbwfuse.read_dataset(directory).scenes
    rows = [f"{scene.colour[24]},{scene.white[24]},{clip}" for scene, clip in zip(scenes, "aba", strict=True)]
    (directory / "frames.csv").write_text("\n".join(["path,white_path,clip", *rows]))
    assert list_groups(directory) == [["rgbw_001_halfres.bin", "rgbw_003_halfres.bin"]]


def test_the_frames_of_a_pan_are_grouped_though_its_ends_share_nothing(tmp_path):
    for index in range(9):
        write_image(tmp_path / f"pan{index}.jpg", data.coffee()[100:260, 45 * index : 45 * index + 200])
    write_textures(tmp_path, 3)
    assert list_groups(tmp_path) == [[f"pan{index}.jpg" for index in range(9)]]


def test_a_dataset_scene_is_grouped_with_its_photograph(photos, dataset):
    groups = group_sources(find_sources([photos, dataset], None))
    assert [sorted(source.file.suffix for source in group) for group in groups] == [[".bin", ".png"]] * 3


def test_noisy_captures_of_one_scene_are_grouped(tmp_path):
    for seed in range(2):
        noise = np.random.default_rng(seed).normal(0, 8, (192, 192, 1))
        image = cv2.GaussianBlur(make_texture(7, 192, 192), (0, 0), 2) * 0.5 + 60 + noise
        write_image(tmp_path / f"burst{seed}.png", image.clip(0, 255).astype(np.uint8))
    assert list_groups(write_textures(tmp_path, 2)) == [["burst0.png", "burst1.png"]]


def test_a_shared_watermark_does_not_relate_images(tmp_path):
    for index in range(6):
        image = cv2.putText(make_texture(index, 200, 300), "Studio 2026", (60, 180), 0, 1, (255, 255, 255), 3)
        write_image(tmp_path / f"{index}.png", image)
    assert list_groups(tmp_path) == []


def test_too_few_groups_are_rejected_unless_the_similarity_check_is_skipped(tmp_path):
    for index in range(3):
        write_image(tmp_path / f"photos/{index}.png", make_texture(0)[index:])
    command = ["synth", tmp_path / "photos", "--out", tmp_path / "out", "--split", "1,1,1"]
    assert "at least 3 unrelated sources, but found 1" in run_cli_expecting_error(*command)
    run_cli(*command, "--skip-similarity-check")
    assert len(read_published_scenes(tmp_path / "out")) == 3


def test_the_comparison_count_is_linear_in_the_image_count(monkeypatch):
    originals = [make_texture(seed)[..., 1] for seed in range(60)]
    fingerprints = [compute_fingerprint(image) for original in originals for image in (original, original[6:, 9:])]
    comparisons, compute_similarity = [], duplicates.compute_similarity
    monkeypatch.setattr(
        duplicates, "compute_similarity", lambda *pair: comparisons.append(pair) or compute_similarity(*pair)
    )
    links = duplicates.link_near_duplicates(fingerprints, duplicates.LIKELY_SIMILARITY)
    assert sorted(links) == [(index, index + 1) for index in range(0, 120, 2)]
    assert len(comparisons) <= 9 * len(fingerprints)  # of 7,140 pairs


def make_groups(sizes):
    groups = [[Source(None, None, None) for _ in range(size)] for size in sizes]
    for digest, source in enumerate(source for group in groups for source in group):
        vars(source)["digest"] = digest
    return groups


@given(st.lists(st.integers(1, 6), min_size=3, max_size=20), st.integers(1, 30), st.integers(1, 30), st.binary())
def test_a_group_is_never_divided_and_no_split_is_empty(sizes, valid_quota, test_quota, secret):
    groups = make_groups(sizes)
    assignments = assign_sources(groups, {"valid": valid_quota, "test": test_quota}, [0, 24, 42], secret, False)
    placements = {item.source.digest: (item.role, item.gains) for item in assignments}
    assert len(assignments) == len(placements) == sum(sizes)
    assert {role for role, _ in placements.values()} == {"train", "valid", "test"}
    assert all(len({placements[source.digest] for source in group}) == 1 for group in groups)


@given(st.integers(1, 9), st.integers(1, 9), st.binary())
def test_gains_are_balanced_in_each_split_and_over_both(valid_quota, test_quota, secret):
    gains = [0, 24, 42]
    assignments = assign_sources(
        make_groups([1] * 20), {"valid": valid_quota, "test": test_quota}, gains, secret, False
    )
    for roles in (["valid"], ["test"], ["valid", "test"]):
        counts = Counter(item.gains for item in assignments if item.role in roles)
        assert np.ptp([counts[gain,] for gain in gains]) <= 1


def test_the_secret_chooses_each_gain():
    groups, gains_by_source = make_groups([1] * 4), defaultdict(set)
    for value in range(40):
        for item in assign_sources(groups, {"valid": 1, "test": 2}, [24, 42], bytes([value]), False):
            gains_by_source[item.source.digest].add(item.gains)
    assert list(gains_by_source.values()) == [{(24,), (42,), (24, 42)}] * 4


def test_held_out_scenes_have_one_gain_by_default_and_all_on_request(tmp_path):
    command = ["synth", write_textures(tmp_path / "photos", 8), "--split", "2,1,1", "--secret", write_secret(tmp_path)]
    run_cli(*command, "--out", tmp_path / "one")
    expected = {("train", (24, 42)): 4} | {(split, (gain,)): 1 for split in ("valid", "test") for gain in (24, 42)}
    assert Counter(read_published_scenes(tmp_path / "one").values()) == expected
    run_cli(*command, "--out", tmp_path / "all", "--all-gains")
    assert {gains for _, gains in read_published_scenes(tmp_path / "all").values()} == {(24, 42)}
    # Otherwise one noise field would appear at two strengths, and could be subtracted out.
    assert read_directory_files(tmp_path / "one").items() < read_directory_files(tmp_path / "all").items()
