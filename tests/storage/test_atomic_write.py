"""Write locks, and the reporting of operating system errors."""

import errno
import fcntl
import os

import pytest

from rgbwfuse import RgbwError
from rgbwfuse.storage.atomic_write import open_output_file, write_file
from rgbwfuse.storage.output_directory import open_output_directory


def make_os_error(code):
    return OSError(code, os.strerror(code))


def patch_flock(monkeypatch, code):
    def raise_error(*arguments):
        raise make_os_error(code)

    monkeypatch.setattr(fcntl, "flock", raise_error)


def test_a_file_is_written_where_flock_fails_with_enolck(tmp_path, monkeypatch):
    patch_flock(monkeypatch, errno.ENOLCK)
    with open_output_file(tmp_path / "a.txt", force=False) as staging_path:
        staging_path.write_text("content")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.txt": "content"}


def test_a_directory_is_written_and_replaced_where_flock_fails_with_enolck(tmp_path, monkeypatch):
    patch_flock(monkeypatch, errno.ENOLCK)
    for content in ("first", "second"):
        with open_output_directory(tmp_path / "out", "fuse", True, ["a.txt"]) as staging_directory:
            (staging_directory / "a.txt").write_text(content)
    assert (tmp_path / "out/a.txt").read_text() == "second"
    assert {path.name for path in tmp_path.rglob("*")} == {"out", "a.txt", ".rgbwfuse.json"}


def test_a_second_writer_is_rejected_where_flock_fails_with_enolck(tmp_path, monkeypatch):
    patch_flock(monkeypatch, errno.ENOLCK)
    with open_output_file(tmp_path / "a.txt", force=False) as staging_path:
        staging_path.touch()
        with (
            pytest.raises(RgbwError, match=r"another command is writing.*lock-marker"),
            open_output_file(tmp_path / "a.txt", force=False),
        ):
            pass


def test_another_flock_error_is_reported(tmp_path, monkeypatch):
    patch_flock(monkeypatch, errno.EIO)
    with pytest.raises(RgbwError, match=r"a\.txt: .*Input/output error"), open_output_file(tmp_path / "a.txt", False):
        pass


def get_command_error(output_directory, write_outputs):
    """Return the message of the error that `write_outputs(staging_directory)` raises inside a command."""
    with pytest.raises(RgbwError) as error, open_output_directory(output_directory, "fuse", False, []) as staging:
        write_outputs(staging)
    return str(error.value)


def test_an_error_of_another_file_names_that_file(tmp_path):
    message = get_command_error(tmp_path / "out", lambda staging: (tmp_path / "weights.pth").read_bytes())
    assert message == f"{tmp_path}/weights.pth: No such file or directory"


def test_an_error_without_a_file_name_is_not_attributed_to_the_output(tmp_path):
    def raise_error(staging):
        raise make_os_error(errno.EMFILE)

    assert get_command_error(tmp_path / "out", raise_error) == f"Too many open files (while creating {tmp_path}/out)"


def test_an_error_of_a_staged_file_names_its_final_path(tmp_path):
    message = get_command_error(tmp_path / "out", lambda staging: (staging / "absent/a.txt").touch())
    assert message == f"{tmp_path}/out/absent/a.txt: cannot be written (No such file or directory)"


def test_a_full_disk_names_the_file_that_was_being_written(tmp_path, monkeypatch):
    def raise_error(descriptor):
        raise make_os_error(errno.ENOSPC)

    monkeypatch.setattr(os, "fsync", raise_error)
    message = get_command_error(tmp_path / "out", lambda staging: write_file(staging / "a.txt", "content"))
    assert message == f"{tmp_path}/out/a.txt: cannot be written (No space left on device)"
