"""The library does not change its caller's global state, and does not depend on it."""

import logging
import os
import pickle
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

import rgbwfuse
from rgbwfuse.formats.tensors import read_tensors
from rgbwfuse.inference import pretrained
from rgbwfuse.networks.layers.local import GlobalLayer
from tests.runtime.support import TORCH_SETTINGS
from tests.support import FAST_TRAINING_SETTINGS, PROFILE, OwnNet, make_synthetic_pair, write_zip


class SignalingNetwork(OwnNet):
    def __init__(self, number):
        super().__init__()
        self.number = number

    def forward(self, bayer, white):
        if self.calls == 1:
            os.kill(os.getpid(), self.number)
        return super().forward(bayer, white)


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_stopped_run_saves_then_raises(number, raised, photos, tmp_path, request):
    original_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore SIGINT
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, original_handler))
    handlers = [signal.getsignal(signal_number) for signal_number in (signal.SIGINT, signal.SIGTERM)]
    seed = torch.manual_seed(77).get_state()
    with pytest.raises(raised):
        rgbwfuse.train(
            "tests.test_global_state:SignalingNetwork",
            tmp_path,
            photos,
            settings=FAST_TRAINING_SETTINGS | {"network.number": int(number)},
        )
    assert read_tensors(tmp_path / "state.safetensors")[1]["step"] == 2
    assert torch.equal(torch.get_rng_state(), seed)
    assert handlers == [signal.getsignal(signal_number) for signal_number in (signal.SIGINT, signal.SIGTERM)]


def test_a_users_network_is_left_untouched():
    network = rgbwfuse.build_network("nafnet").double()
    rgbwfuse.NetworkFuser(network, 64)(rgbwfuse.RgbwFrame(*make_synthetic_pair(34, 50)))
    assert all(module.training for module in network.modules())
    assert all(module.window is None for module in network.modules() if isinstance(module, GlobalLayer))
    assert all(weight.dtype == torch.float64 and weight.is_contiguous() for weight in network.parameters())


@pytest.mark.parametrize("setting", TORCH_SETTINGS)
def test_the_callers_settings_change_no_result(setting, photos, tmp_path):
    planes, noise = make_synthetic_pair(32, 48), rgbwfuse.NoiseModel(2, 40)
    mosaic = rgbwfuse.MosaicFrame(planes[0])

    def compute_outputs(name):
        pretrained._load_cached_fuser.cache_clear()
        trained = rgbwfuse.train("nafnet", tmp_path / name, photos, settings=FAST_TRAINING_SETTINGS | {"steps": 1})
        frames = [rgbwfuse.fuse(*planes, method, noise=noise) for method in ("lite", "classical")]
        frames += [rgbwfuse.fuse(mosaic, method=method, noise=noise) for method in ("lite", "classical")]
        frames.append(rgbwfuse.fuse(*planes, trained.model))
        return frames, rgbwfuse.Scorer().score(*planes, PROFILE).as_dict()

    with TORCH_SETTINGS[setting]():
        frames, scores = compute_outputs("inside")
    expected_frames, expected_scores = compute_outputs("outside")
    assert scores == pytest.approx(expected_scores, abs=1e-6)
    assert np.abs(np.array(frames, int) - expected_frames).max() <= 1


@pytest.mark.slow
def test_calls_preserve_seeds_threads_and_loggers(dataset, tmp_path):
    def get_state():
        levels = {name: logging.getLogger(name).level for name in ("", "rgbwfuse", "torch.onnx")}
        streams = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
        return streams, torch.get_num_threads(), torch.is_grad_enabled(), levels

    import torch.onnx

    torch.save(OwnNet().state_dict(), tmp_path / "own.pth")
    before = get_state()
    rgbwfuse.list_methods()
    rgbwfuse.fuse_dataset(dataset, tmp_path / "out", rgbwfuse.load_fuser("tests.support:OwnNet", tmp_path / "own.pth"))
    rgbwfuse.score(tmp_path / "out", dataset, gains=[24])
    rgbwfuse.export("tests.support:OwnNet", tmp_path / "m.onnx", weights=tmp_path / "own.pth", size=(32, 32))
    assert get_state() == before


class GroundTruthDataset(torch.utils.data.Dataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return 200

    def __getitem__(self, index):
        return int(self.dataset.truth(self.dataset.scenes[index % 3]).sum())


def test_a_zipped_dataset_is_read_in_loader_workers(dataset, tmp_path):
    padding = {f"notes/{index}.txt": "" for index in range(40)}
    truths = GroundTruthDataset(rgbwfuse.read_dataset(write_zip(dataset, tmp_path / "set.zip", extra=padding)))
    expected = [truths[index] for index in range(len(truths))]
    assert list(torch.utils.data.DataLoader(truths, None, num_workers=2)) == expected
    assert pickle.loads(pickle.dumps(truths))[1] == expected[1]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere workers cannot be forked")
def test_a_script_without_a_main_guard_trains_with_workers(photos, tmp_path):
    settings = FAST_TRAINING_SETTINGS | {"data.workers": 1}
    call = f"rgbwfuse.train('nafnet', 'run', {str(photos)!r}, settings={settings})"
    (tmp_path / "script.py").write_text(f"import rgbwfuse\nprint({call}.step)")
    assert subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True) == "4\n"


def test_unambiguous_argument_types_are_accepted():
    bayer, white = make_synthetic_pair(34, 50)
    expected = rgbwfuse.fuse(bayer, white, noise=rgbwfuse.read_noise("mipi").at(24))
    assert (rgbwfuse.fuse(torch.tensor(bayer.astype(int)), white.tolist(), noise="mipi", gain=24) == expected).all()
    assert rgbwfuse.fuse(bayer, white, OwnNet()).shape == bayer.shape
    assert (rgbwfuse.render(bayer.tolist(), PROFILE) == rgbwfuse.render(bayer, PROFILE)).all()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda frame: rgbwfuse.fuse("DS", "out.zip"), "fuse_dataset"),
        (lambda frame: rgbwfuse.fuse(frame, noise="mipi"), "needs the frame's gain"),
        (lambda frame: rgbwfuse.fuse(frame, noise=(1, 2)), "NoiseModel"),
        (lambda frame: rgbwfuse.fuse(frame, method=3), "a method is"),
        (lambda frame: rgbwfuse.fuse(frame, sensor="junk"), "neither a sensor file nor a preset"),
        (lambda frame: rgbwfuse.fuse(frame, gain=24), "needs one"),
        (lambda frame: rgbwfuse.fuse([[1, 2], [3]], frame.white), "array"),
        (lambda frame: rgbwfuse.load_fuser(lambda frame: frame.bayer, tta=True), "neither `weights` nor `tta`"),
        (lambda frame: rgbwfuse.render(frame.bayer, "scene.xml"), "read_profile"),
        (lambda frame: rgbwfuse.read_bin(frame.bayer), "a path was expected"),
    ],
)
def test_invalid_arguments_are_rejected(call, cause):
    with pytest.raises(rgbwfuse.RgbwError, match=cause):
        call(rgbwfuse.RgbwFrame(*make_synthetic_pair(34, 50)))
