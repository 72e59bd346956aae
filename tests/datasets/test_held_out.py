"""No command deletes, trains on or publishes a challenge's held-out data."""

import csv
import shutil
import stat
import sys
from pathlib import Path

import pytest

import rgbwfuse
from rgbwfuse.formats.tables import encode_csv
from rgbwfuse.scoring.hosting import run_platform
from rgbwfuse.simulation.sources import find_sources
from rgbwfuse.storage.atomic_write import open_output_file
from rgbwfuse.storage.output_manifest import (
    OUTPUT_MANIFEST_NAME,
    OutputRecord,
    compute_checksum,
    encode_output_manifest,
    read_output_manifest,
)
from tests.challenge.test_split_groups import make_texture, write_image, write_secret, write_textures
from tests.support import (
    FAST_TRAINING_SETTINGS,
    as_options,
    copy_directory,
    read_directory_files,
    run_cli,
    run_cli_expecting_error,
    write_zip,
)

SPLIT_OPTIONS = ("--split", "2,1,1")


def read_rows(path):
    with path.open(newline="") as stream:
        return list(csv.DictReader(stream))


def remove_declarations(challenge):
    """Reduce `challenge` to what a release without role files wrote, and update its manifest accordingly."""
    for path in challenge.rglob("split-role.toml"):
        path.unlink()
    source_list = challenge / "organiser/sources.csv"
    source_list.write_text(
        encode_csv([{key: row[key] for key in ("scene", "source")} for row in read_rows(source_list)])
    )
    entries = read_output_manifest(challenge) | {
        "organiser/sources.csv": OutputRecord("synth", compute_checksum(source_list))
    }
    (challenge / OUTPUT_MANIFEST_NAME).write_text(encode_output_manifest(entries))


@pytest.fixture
def source_photos(tmp_path):
    return write_textures(tmp_path / "photos", 4)


@pytest.fixture
def declared_challenge(source_photos, tmp_path):
    directory = tmp_path / "project/challenge"
    run_cli("synth", source_photos, "--out", directory, *SPLIT_OPTIONS, "--secret", write_secret(tmp_path))
    return directory


@pytest.fixture(params=["declared roles", "inferred roles"])
def challenge(request, declared_challenge):
    if request.param == "inferred roles":
        remove_declarations(declared_challenge)
    return declared_challenge


def list_training_scenes(challenge):
    return [scene.name for scene in rgbwfuse.read_dataset(challenge / "train").scenes]


def list_source_names(path):
    return sorted(source.scene or Path(source.label).name for source in find_sources([path], None))


def test_no_option_of_synth_loses_held_out_data(challenge, source_photos, tmp_path):
    expected = read_directory_files(challenge)
    write_image(tmp_path / "extra.png", make_texture(9))
    held_out_source = read_rows(challenge / "organiser/sources.csv")[-1]["source"]
    other_sources = [path for path in source_photos.iterdir() if path != Path(held_out_source)]
    for arguments, cause in [
        ([source_photos, "--out", challenge], "not even --force deletes"),
        ([source_photos, "--out", challenge / "organiser"], "holds a challenge's secret"),
        ([source_photos, "--out", challenge / "organiser/test"], "lies in the test split"),
        ([source_photos, "--out", challenge / "train/more", *SPLIT_OPTIONS], "lies in the train split"),
        ([source_photos, "--out", challenge, *SPLIT_OPTIONS, "--secret", write_secret(tmp_path, 1)], "differs from"),
        ([source_photos, "--out", challenge, "--split", "1,2,1"], "from train to valid"),
        ([*other_sources, tmp_path / "extra.png", "--out", challenge, *SPLIT_OPTIONS], "delete the held-out ground"),
    ]:
        assert cause in run_cli_expecting_error("synth", *arguments, "--force")
    assert read_directory_files(challenge) == expected


def test_a_challenge_is_regenerated_from_its_own_secret(challenge, source_photos):
    expected = read_directory_files(challenge / "organiser/test/GT_bayer")
    run_cli("synth", source_photos, "--out", challenge, *SPLIT_OPTIONS, "--all-gains", "--force")
    assert read_directory_files(challenge / "organiser/test/GT_bayer") == expected
    assert not (challenge / "organiser/replaced").exists()


def test_regenerating_with_other_settings_keeps_every_previous_ground_truth(challenge, source_photos):
    expected = []
    for seed in (1, 2):
        expected.append(read_directory_files(challenge / "organiser/test/GT_bayer"))
        run_cli("synth", source_photos, "--out", challenge, *SPLIT_OPTIONS, "--seed", seed, "--force")
    assert [
        read_directory_files(challenge / f"organiser/replaced/{number}/test/GT_bayer") for number in (1, 2)
    ] == expected
    assert list_source_names(challenge) == list_training_scenes(challenge)


@pytest.mark.parametrize("moved", ["organiser/secret.txt", "organiser"])
def test_a_challenge_whose_secret_is_stored_elsewhere_is_kept(moved, challenge, source_photos, tmp_path):
    (challenge / moved).rename(tmp_path / "safe")
    command = ["synth", source_photos, "--out", challenge, "--force"]
    assert "not even --force deletes" in run_cli_expecting_error(*command)
    assert "secret.txt: is missing" in run_cli_expecting_error(*command, *SPLIT_OPTIONS)


@pytest.mark.parametrize("pattern", ["organiser/secret.txt", "organiser/sources.csv", "organiser/test/GT_bayer/*/*"])
def test_a_single_file_output_never_replaces_held_out_data(pattern, challenge):
    (target,) = challenge.glob(pattern)
    expected = target.read_bytes()
    with pytest.raises(rgbwfuse.RgbwError, match="held-out data"), open_output_file(target, force=True) as path:
        path.write_text("replaced")
    assert target.read_bytes() == expected


def test_fuse_does_not_replace_held_out_ground_truth(challenge):
    scene = rgbwfuse.read_dataset(challenge / "organiser/test").scenes[0]
    inputs = [*scene.colour.values(), *scene.white.values()]
    assert "held-out data" in run_cli_expecting_error(
        "fuse", *inputs, "--method", "classical", "--out", scene.truth, "--force"
    )


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
def test_only_its_owner_can_read_the_secret(declared_challenge):
    assert stat.S_IMODE((declared_challenge / "organiser/secret.txt").stat().st_mode) == 0o600


def test_an_input_that_equals_its_ground_truth_is_not_published(source_photos, tmp_path):
    noise = rgbwfuse.NoiseProfile({6: rgbwfuse.NoiseModel(1e-6, 1e-6)}, rgbwfuse.RawLevels(64, 1023))
    with pytest.raises(rgbwfuse.RgbwError, match="6 dB would be the held-out ground truth"):
        rgbwfuse.synth(source_photos, tmp_path / "out", noise=noise, gains=[6], split=(2, 1, 1))


def test_train_on_a_challenges_root_uses_the_train_split(challenge, tmp_path):
    run_cli(
        "train",
        "nafnet",
        "--data",
        challenge,
        "--out",
        tmp_path / "run",
        *as_options(FAST_TRAINING_SETTINGS | {"steps": 1}),
    )
    scene_list = (tmp_path / "run/scenes.csv").read_text()
    assert scene_list.count("train_bayer_half_gt") == 2
    assert "organiser" not in scene_list


def test_train_rejects_a_held_out_split(challenge, tmp_path):
    options = ["--out", tmp_path / "run", *as_options(FAST_TRAINING_SETTINGS)]
    assert "held-out split" in run_cli_expecting_error(
        "train", "nafnet", "--data", challenge / "organiser/test/GT_bayer", *options
    )


def test_patches_of_a_challenges_root_are_those_of_its_train_split(challenge):
    actual, expected = (
        rgbwfuse.PatchDataset(path, rgbwfuse.Sampling(patch=32)) for path in (challenge, challenge / "train")
    )
    assert all(actual[index]["truth"].equal(expected[index]["truth"]) for index in range(10))


def test_a_zipped_challenge_gives_its_train_split(challenge, tmp_path):
    assert list_source_names(write_zip(challenge, tmp_path / "c.zip")) == list_training_scenes(challenge)


def test_a_larger_directory_gives_neither_held_out_scenes_nor_their_previews(challenge):
    write_image(challenge.parent / "unrelated.png", make_texture(9))
    run_cli("view", challenge / "organiser/test/GT_bayer", "--out", challenge.parent / "previews")
    assert list_source_names(challenge.parent) == [*list_training_scenes(challenge), "unrelated.png"]


def test_a_larger_directory_does_not_give_the_photographs_of_held_out_scenes(challenge, tmp_path):
    training_photos = [Path(row["source"]).name for row in read_rows(challenge / "organiser/sources.csv")[:2]]
    assert list_source_names(tmp_path) == sorted(training_photos + list_training_scenes(challenge))


def test_a_larger_directory_does_not_give_the_ground_truth_in_a_bundle(declared_challenge, real_alexnet):
    project = declared_challenge.parent
    rgbwfuse.bundle(declared_challenge, project / "competition.zip")
    assert list_source_names(project) == list_training_scenes(declared_challenge)
    assert list_source_names(project / "competition.zip") == list_training_scenes(declared_challenge)


def test_a_held_out_split_keeps_its_role_when_moved_or_linked(declared_challenge, source_photos):
    copy_directory(declared_challenge / "organiser/test", source_photos / "renamed")
    (source_photos / "link").symlink_to(declared_challenge / "organiser/valid/GT_bayer")
    assert list_source_names(source_photos) == ["0.png", "1.png", "2.png", "3.png"]


def test_a_held_out_split_is_read_only_when_named(challenge):
    assert [source.is_held_out for source in find_sources([challenge / "organiser/valid"], None)] == [True]
    with pytest.raises(rgbwfuse.RgbwError, match="holds only held-out splits"):
        find_sources([challenge / "organiser"], None)


def test_ordinary_directories_named_like_splits_are_sources(tmp_path):
    for seed, name in enumerate(("train", "valid", "test")):
        write_image(tmp_path / name / f"{name}.png", make_texture(seed))
    assert list_source_names(tmp_path) == ["test.png", "train.png", "valid.png"]


def test_a_damaged_role_file_is_an_error(declared_challenge):
    (declared_challenge / "organiser/test/split-role.toml").write_text('role = "tset"')
    with pytest.raises(rgbwfuse.RgbwError, match=r"split-role\.toml: role"):
        find_sources([declared_challenge], None)


def test_phases_with_equal_frames_are_refused_even_without_the_similarity_check(dataset, tmp_path, real_alexnet):
    options = ["--out", tmp_path / "b.zip", "--skip-similarity-check"]
    assert "must not overlap" in run_cli_expecting_error("bundle", dataset, "--test", dataset, *options)


def test_phases_that_share_one_photograph_are_refused(source_photos, tmp_path, real_alexnet):
    paths = sorted(source_photos.iterdir())
    rgbwfuse.synth(paths[:2], tmp_path / "first")
    rgbwfuse.synth(paths[1:], tmp_path / "second", seed=1)
    command = ["bundle", tmp_path / "first", "--test", tmp_path / "second", "--out", tmp_path / "b.zip"]
    assert run_cli_expecting_error(*command).count("shows the same scene as") == 1
    run_cli(*command, "--skip-similarity-check")


def test_an_uncertain_overlap_is_a_warning(dataset, photos, tmp_path, monkeypatch, real_alexnet):
    monkeypatch.setattr("rgbwfuse.challenge.phases.CERTAIN_SIMILARITY", 1.1)
    rgbwfuse.synth(photos / "0.png", tmp_path / "second")
    command = ["bundle", dataset, "--test", tmp_path / "second", "--out", tmp_path / "b.zip"]
    assert "or a similar one" in run_cli(*command, stream="stderr")


def test_a_challenge_whose_train_split_has_a_held_out_scene_is_refused(challenge, tmp_path, real_alexnet):
    (held_out,) = challenge.glob("organiser/test/GT_bayer/*/*")
    shutil.copy(held_out, next(challenge.glob("train/GT_bayer/*/*")))
    assert "must not overlap" in run_cli_expecting_error("bundle", challenge, "--out", tmp_path / "b.zip")


def test_a_bundle_respects_the_roles_of_splits(challenge, tmp_path, real_alexnet):
    options = ["--out", tmp_path / "b.zip"]
    assert "ground truth is public" in run_cli_expecting_error("bundle", challenge / "train", *options)
    assert "lies in the valid split" in run_cli_expecting_error("bundle", challenge, "--out", challenge / "valid/b.zip")


@pytest.mark.parametrize(("all_gains", "expected_count"), [(False, 1), (True, 2)])
def test_a_bundle_publishes_no_input_at_an_unscored_gain(all_gains, expected_count, tmp_path, real_alexnet):
    rgbwfuse.synth(write_textures(tmp_path / "photos", 5), tmp_path / "out", split=(1, 2, 2), all_gains=all_gains)
    rgbwfuse.bundle(tmp_path / "out", tmp_path / "b.zip", gains=[42])
    shutil.unpack_archive(tmp_path / "b.zip", tmp_path / "b")
    public = rgbwfuse.read_dataset(tmp_path / "b/validation_public_data/valid")
    assert [list(scene.colour) for scene in public.scenes] == [[42]] * expected_count
    sample = tmp_path / "b/validation_starting_kit/sample_submission.zip"
    result = rgbwfuse.score(sample, tmp_path / "b/validation_reference", scorer=rgbwfuse.Scorer("none"))
    assert len(result.frames) == expected_count


def test_one_phase_never_mixes_the_valid_and_test_splits(source_photos, tmp_path, real_alexnet):
    rgbwfuse.synth(source_photos, tmp_path / "out", split=(2, 1, 1), all_gains=True)
    assert "mixes the test and valid splits" in run_cli_expecting_error(
        "bundle", tmp_path / "out/organiser", "--out", tmp_path / "b.zip"
    )


def test_the_scoring_program_does_not_follow_links_to_the_ground_truth(dataset, tmp_path, capsys):
    (tmp_path / "res").mkdir()
    for scene in rgbwfuse.read_dataset(copy_directory(dataset, tmp_path / "ref")).scenes:
        for gain in scene.colour:
            (tmp_path / f"res/{scene.name}_{gain}db.bin").symlink_to(scene.truth.label)
    assert run_platform([str(tmp_path), str(tmp_path / "out")], tmp_path) == 1
    assert "is a symbolic link" in capsys.readouterr().err
