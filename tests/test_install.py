"""What a fresh install meets: torch's file formats, and too old a Python."""

import hashlib
import os
import shutil
import subprocess
import sys

import pytest
import torch

from rgbwfuse import RgbwError
from rgbwfuse.formats import tensors as weights
from rgbwfuse.formats.tensors import read_packaged, read_tensors
from rgbwfuse.isp.demosaicnet import WEIGHTS_PATH
from tests.support import ROOT

PACKAGED = [
    ("demosaicnet", "demosaicnet/data/bayer.pth"),
    ("lpips", "lpips/weights/v0.1/alex.pth"),
    ("lpips", "lpips/weights/v0.1/vgg.pth"),
]


@pytest.fixture
def strict_torch(monkeypatch):
    """From 2.16 torch refuses the old format unless it is told to trust the file."""
    original = torch.serialization._legacy_load

    def load_legacy_format(stream, map_location, pickle_module, *rest, **options):
        assert pickle_module.__name__ == "pickle", "weights_only=True needs the zip format"
        return original(stream, map_location, pickle_module, *rest, **options)

    monkeypatch.setattr(torch.serialization, "_legacy_load", load_legacy_format)


def save_old(value, path):
    torch.save(value, path, _use_new_zipfile_serialization=False)
    return path


@pytest.mark.parametrize(("package", "name"), PACKAGED)
def test_the_weights_of_our_dependencies_load(strict_torch, package, name):
    assert len(read_packaged(package, name)) >= 5


def test_an_old_file_is_known_by_its_content_and_not_its_name(strict_torch, tmp_path, monkeypatch):
    path = save_old({"features.0.bias": torch.ones(2)}, tmp_path / "alexnet-owt-7be5be79.pth")
    with pytest.raises(RgbwError, match=r"7be5be79\.pth: is in the format of torch before 1\.6.*convert it"):
        read_tensors(path)
    monkeypatch.setattr(weights, "_KNOWN_SHA256", {hashlib.sha256(path.read_bytes()).hexdigest()})
    assert read_tensors(path)[0]["features.0.bias"].tolist() == [1, 1]


def test_an_unknown_old_file_runs_no_code(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(RgbwError, match="cannot be loaded safely"):
        read_tensors(save_old({"x": DirectoryCreator()}, tmp_path / "a.pth"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "cause"), [(b"", "not a weights file"), (b"<html>", "not a weights file"), (b"PK\3\4", "not a whole")]
)
def test_other_files_get_their_own_cause(tmp_path, content, cause):
    (tmp_path / "a.pth").write_bytes(content)
    with pytest.raises(RgbwError, match=rf"a\.pth: is {cause}"):
        read_tensors(tmp_path / "a.pth")


@pytest.mark.parametrize("first", range(3))
def test_a_wrapped_state_dict_is_found(tmp_path, first):
    wrappers = list(enumerate(["params_ema", "params", "state_dict"]))[first:]
    stored = {key: {"module.body.w": torch.tensor(rank), "module.w": torch.ones(1)} for rank, key in reversed(wrappers)}
    torch.save(stored | {"iter": 5}, tmp_path / "a.pth")
    assert read_tensors(tmp_path / "a.pth", "body.") == ({"body.w": first}, None)


def test_a_layer_that_is_called_module_keeps_its_name(tmp_path):
    torch.save({"module.w": torch.ones(1), "params": torch.ones(1)}, tmp_path / "a.pth")
    assert set(read_tensors(tmp_path / "a.pth")[0]) == {"module.w", "params"}
    torch.save({"model": {"w": torch.ones(1)}}, tmp_path / "b.pth")
    assert set(read_tensors(tmp_path / "b.pth")[0]) == {"model.w"}


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_names_the_python_it_needs_and_a_retry_works(tmp_path):
    for name in ("Makefile", "pyproject.toml", ".python-version"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "old").mkdir()
    (tmp_path / "old/sitecustomize.py").write_text("import sys; sys.version_info = (3, 13, 0)")

    def make(target, **environment):
        command = ["make", target, f"PYTHON={sys.executable}"]
        return subprocess.run(command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True)

    failed = make("demo", PYTHONPATH=str(tmp_path / "old"))
    assert failed.returncode and "needs Python 3.14 or later" in failed.stderr and not (tmp_path / ".venv").exists()
    assert make(".venv/bin/pip").returncode == 0 and (tmp_path / ".venv/bin/pip").exists()


def test_the_shipped_demosaicnet_weights_equal_the_authors():
    actual, expected = read_tensors(WEIGHTS_PATH)[0], read_packaged("demosaicnet", "demosaicnet/data/bayer.pth")
    assert actual.keys() == expected.keys()
    assert all(torch.equal(actual[name], expected[name]) for name in expected)
