"""Checkpoints that other trainers wrote: wrapper keys, prefixes, suffixes and pickled hyperparameters."""

import argparse
import collections
import enum
import pathlib

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.optim.swa_utils import AveragedModel

import rgbwfuse
from rgbwfuse import RgbwError
from rgbwfuse.formats.state_dict_search import match_state_dict
from rgbwfuse.networks.checkpoint import load_model
from tests.networks.user_networks import BlockStack, ExtraStateNetwork, LazyNetwork, get_import_path
from tests.support import FAST_TRAINING_SETTINGS, make_synthetic_pair, run_cli, run_cli_expecting_error

METHOD = get_import_path(BlockStack)
NETWORK, OTHER_WEIGHTS = BlockStack(), BlockStack().state_dict()
WEIGHTS = NETWORK.state_dict()
Stage = enum.Enum("Stage", "TRAIN")


def add_prefix(prefix, state_dict=WEIGHTS):
    return {prefix + key: tensor for key, tensor in state_dict.items()}


def assert_loads(path, expected=WEIGHTS, method=METHOD):
    torch.testing.assert_close(dict(load_model(path, method)[0].state_dict()), dict(expected), rtol=0, atol=0)


@pytest.fixture
def save_checkpoint(tmp_path):
    def save(content, name="last.ckpt"):
        torch.save(content, tmp_path / name)
        return tmp_path / name

    return save


CHECKPOINTS = {
    "plain": WEIGHTS,
    "DataParallel of compile": add_prefix("module._orig_mod."),
    "compiled submodule": {key.replace("tail.", "tail._orig_mod."): tensor for key, tensor in WEIGHTS.items()},
    "AveragedModel": AveragedModel(NETWORK).state_dict(),
    "tutorial": {"epoch": 3, "model_state_dict": WEIGHTS, "optimizer": {"state": {0: {"step": torch.ones(())}}}},
    "Lightning with a loss network": {"state_dict": add_prefix("net.") | {"loss.tail.0.weight": torch.ones(2)}},
    "list": [WEIGHTS, {"lr": 0.1}],
    "equal copies": {"model": WEIGHTS, "best": add_prefix("module.")},
    "BasicSR": {"params": OTHER_WEIGHTS, "params_ema": WEIGHTS},
    "wider teacher": {"a_teacher": BlockStack(width=16).state_dict(), "student": WEIGHTS},
    "deeper teacher": {"a_teacher": BlockStack(depth=2).state_dict(), "student": WEIGHTS},
    "hyperparameters": {
        "args": argparse.Namespace(data=pathlib.Path("data"), stage=Stage.TRAIN),
        "best_psnr": np.float64(35.2),
        "history": collections.defaultdict(list, loss=[np.ones(2)]),
        "state_dict": WEIGHTS,
    },
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_the_state_dict_is_found(name, save_checkpoint):
    assert_loads(save_checkpoint(CHECKPOINTS[name]))


@pytest.mark.parametrize("name", ["a.pth.tar", "a.safetensors", "a.bin", "checkpoint"])
def test_the_content_determines_the_format(name, save_checkpoint, tmp_path):
    assert_loads(save_checkpoint(WEIGHTS, name))
    save_file(add_prefix("model.", OTHER_WEIGHTS), tmp_path / f"other-{name}.pth")
    assert_loads(tmp_path / f"other-{name}.pth", OTHER_WEIGHTS)


@pytest.mark.parametrize("method", ["nafnet", "lite", "lite-v1"])
def test_a_built_in_networks_state_dict_is_found(method, save_checkpoint):
    expected = rgbwfuse.build_network(method).state_dict()
    path = save_checkpoint({"state_dict": add_prefix("model._orig_mod.", expected) | add_prefix("loss.")})
    assert_loads(path, expected, method.removesuffix("-v1"))


def test_a_network_with_a_compiled_submodule_keeps_its_keys():
    expected = add_prefix("body._orig_mod.")
    assert match_state_dict(add_prefix("model.body."), expected).keys() == expected.keys()


def test_a_checkpoint_may_refer_to_itself(save_checkpoint):
    content = {"model": WEIGHTS}
    content["parent"] = content
    assert_loads(save_checkpoint(content))


def test_a_key_selects_a_state_dict_that_an_earlier_key_also_refers_to(save_checkpoint):
    assert_loads(f"{save_checkpoint({'last': WEIGHTS, 'ema': OTHER_WEIGHTS, 'best': WEIGHTS})}::best")


def test_an_ambiguous_match_says_how_to_select(save_checkpoint, dataset, tmp_path):
    path = save_checkpoint({"state_dict": add_prefix("model.") | add_prefix("ema.module.", OTHER_WEIGHTS)})
    arguments = "fuse", dataset, "--method", METHOD, "--out", tmp_path / "out", "--weights"
    message = run_cli_expecting_error(*arguments, path)
    assert "under state_dict.ema.module, state_dict.model; " in message
    assert "FILE::state_dict.ema.module" in message
    assert "key state_dict.ema.module" in run_cli(*arguments, f"{path}::state_dict.ema", stream="stderr")
    assert_loads(f"{path}::state_dict.ema", OTHER_WEIGHTS)
    assert_loads(f"{path}::state_dict.model")


def test_init_takes_a_selected_state_dict(save_checkpoint, photos, tmp_path):
    path = save_checkpoint({"state_dict": OTHER_WEIGHTS, "state_dict_ema": WEIGHTS}, "best.pth.tar")
    settings = FAST_TRAINING_SETTINGS | {"init": f"{path}::state_dict_ema", "optimizer.lr": 1e-9}
    run = rgbwfuse.train(METHOD, tmp_path / "run", photos, settings=settings)
    torch.testing.assert_close(load_model(run.model, METHOD)[0].state_dict(), WEIGHTS)


@pytest.mark.parametrize(
    ("content", "key", "message"),
    [
        ({"model": BlockStack(depth=2).state_dict()}, "", r"holds blocks\.1\.weight, which is not a key"),
        (WEIGHTS | add_prefix("refiner."), "", r"holds refiner\.blocks\.0\.weight, which is not a key"),
        ({"model": BlockStack(width=4).state_dict()}, "", r"tail\.0\.weight has the shape \(4, 8, 1, 1\)"),
        ({"model": {"conv.weight": torch.ones(1)}}, "", r"none of the network's keys.*first is model\.conv\.weight"),
        ({"model": WEIGHTS}, "::ema", "no tensors under ema; its top-level keys include model"),
        ({key: tensor.to("meta") for key, tensor in WEIGHTS.items()}, "", "is sparse, or has no data"),
        (NETWORK, "", r"pickled module, save the state dict"),
        ({"model": WEIGHTS, "losses": collections.deque([1.0])}, "", "cannot be skipped; save the state dict"),
    ],
)
def test_a_mismatch_names_the_file_and_the_cause(content, key, message, save_checkpoint):
    with pytest.raises(RgbwError, match=rf"last\.ckpt: .*{message}"):
        load_model(f"{save_checkpoint(content)}{key}", METHOD)


@pytest.mark.parametrize(("network_class", "key"), [(LazyNetwork, "tail.weight"), (ExtraStateNetwork, "_extra_state")])
def test_a_network_with_unloadable_state_is_rejected(network_class, key, save_checkpoint):
    with pytest.raises(RgbwError, match=rf"last\.ckpt: cannot be loaded into .*, whose {key} is"):
        load_model(save_checkpoint(WEIGHTS), get_import_path(network_class))


def test_a_pickled_object_is_neither_imported_nor_called(save_checkpoint, tmp_path):
    class FileCreator:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    allowlist = torch.serialization.get_safe_globals()
    assert_loads(save_checkpoint({"callback": FileCreator(), "model": WEIGHTS}))
    assert not (tmp_path / "created").exists()
    assert set(torch.serialization.get_safe_globals()) == set(allowlist)


def test_the_shared_checkpoints_give_one_result(shared, monkeypatch):
    directory, frame = shared / "awkward/checkpoints", rgbwfuse.RgbwFrame(*make_synthetic_pair(32, 48))
    monkeypatch.syspath_prepend(shared)
    method = "awkward.checkpoints.mine:Net"
    paths = [path for path in directory.iterdir() if path.is_file() and path.suffix != ".py"]
    results = {rgbwfuse.load_fuser(method, path)(frame).tobytes() for path in paths}
    assert len(paths) > 1
    assert results == {rgbwfuse.load_fuser(method, directory / "plain.pth")(frame).tobytes()}
