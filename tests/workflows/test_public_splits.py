"""No command writes renders of held-out ground truth into a split that will be published."""

import pytest

import rgbwfuse
from tests.support import read_directory_files, run_cli, run_cli_expecting_error

COMMANDS = ["rank", "score", "view"]


@pytest.fixture(scope="module")
def challenge(tmp_path_factory, photos):
    directory = tmp_path_factory.mktemp("hosting") / "challenge"
    rgbwfuse.synth(photos, directory, gains=[24], split=(70, 15, 15))
    rgbwfuse.fuse_dataset(directory / "test", directory.with_name("submission"), "classical")
    return directory


def build_arguments(command, challenge):
    ground_truth = challenge / "organiser/test"
    if command == "view":
        return [command, ground_truth, "--format", "dng"]
    return [command, challenge.with_name("submission"), "--truth", ground_truth, "--lpips", "none", "--no-report"]


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("split", ["train", "valid", "test"])
def test_an_output_directory_in_a_public_split_is_rejected(challenge, command, split):
    expected = read_directory_files(challenge)
    message = run_cli_expecting_error(
        *build_arguments(command, challenge), "--out", challenge / split / "a/b", "--force"
    )
    assert f"lies in the {split} split" in message
    assert read_directory_files(challenge) == expected


@pytest.mark.parametrize("command", COMMANDS)
def test_an_output_directory_beside_the_withheld_splits_is_accepted(challenge, command):
    output_directory = challenge / "organiser" / command
    run_cli(*build_arguments(command, challenge), "--out", output_directory)
    assert read_directory_files(output_directory)
