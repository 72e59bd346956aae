import pickle

import pytest
import torch
from safetensors.torch import save_file

import rgbwfuse
from rgbwfuse.formats.tensors import write_tensors
from rgbwfuse.networks.checkpoint import ModelInfo, migrate_lite, save_model
from tests.support import (
    OwnNet,
    run_cli,
)


def test_an_untrusted_checkpoint_runs_no_code(tmp_path, monkeypatch):
    class PicklePayload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    torch.save({"x": PicklePayload()}, tmp_path / "a.pth")
    (tmp_path / "b.safetensors").write_bytes(pickle.dumps(PicklePayload()))
    save_model(tmp_path / "c.safetensors", OwnNet(), ModelInfo(method="trap:Net"))
    write_tensors(tmp_path / "d.safetensors", {}, {"format": 5})
    write_tensors(tmp_path / "e.safetensors", {}, {"format": 1, "method": "nafnet", "config": {"width": 2048}})
    causes = {"a.pth": "plain tensors", "b.safetensors": "safely", "c.safetensors": "if you trust it"}
    for name, cause in (causes | {"d.safetensors": "upgrade", "e.safetensors": "lacks"}).items():
        with pytest.raises(rgbwfuse.RgbwError, match=f"{name}: .*{cause}"):
            rgbwfuse.load_fuser(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_a_users_class_takes_a_plain_state_dict(dataset, tmp_path):
    save_file(OwnNet().state_dict(), tmp_path / "w.safetensors")
    run_cli(
        "fuse",
        dataset,
        "--out",
        tmp_path / "s.zip",
        "--method",
        "tests.support:OwnNet",
        "--weights",
        tmp_path / "w.safetensors",
        "--tta",
    )
    assert "valid" in run_cli("check", tmp_path / "s.zip", "--inputs", dataset)


@pytest.mark.parametrize(
    ("format_version", "method", "expected"),
    [(1, "lite", "lite-v1"), (2, "lite", "lite-v1"), (4, "lite", "lite"), (2, "nafnet", "nafnet"), (3, "live", "live")],
)
def test_migration_selects_the_design_and_keeps_the_configuration(format_version, method, expected):
    assert migrate_lite(format_version, method, {"white": False}) == (expected, {"white": False})


def test_lite_of_format_3_has_no_gates_and_keeps_its_explicit_settings():
    method, config = migrate_lite(3, "lite", {"widths": (8, 8, 8, 8)})
    assert (method, config["gated"], config["widths"]) == ("lite", False, (8, 8, 8, 8))
