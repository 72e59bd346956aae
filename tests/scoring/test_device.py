"""Scoring on the meta device, where reading a tensor back raises, copies nothing to the host but the scores."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import rgbwfuse
from rgbwfuse.isp.pipeline import DEMOSAIC_NAMES, render_batch, upload_profile
from rgbwfuse.runtime.transfer import upload_image
from rgbwfuse.scoring import evaluation
from tests.support import LEVELS, PROFILE, make_synthetic_pair
from tests.training.step_support import OperatorRecorder

META = torch.device("meta")
SCENE_COUNT, GAINS = 2, (24, 42)


class TransferRecorder(TorchFunctionMode):
    """Records uploads to the meta device, and answers `tolist` on it with ones. Any other read-back raises."""

    def __init__(self):
        super().__init__()
        self.uploads, self.read_back_shapes = [], []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.tolist and args[0].is_meta:
            self.read_back_shapes.append(tuple(args[0].shape))
            return np.ones(args[0].shape).tolist()
        result = function(*args, **kwargs or {})
        if function is torch.Tensor.to and args[0].is_cpu and result.is_meta:
            self.uploads.append((result.dtype, result.numel()))
        return result


def get_mixed_device_operators(recorder):
    return {name for name, device_types in recorder.calls if len(device_types) > 1}


@pytest.fixture(scope="module")
def platform(tmp_path_factory):
    """A directory with `res` and `ref`, as a challenge's platform has them."""
    directory = tmp_path_factory.mktemp("platform")
    prediction, target = make_synthetic_pair(32, 48)
    for index in range(1, SCENE_COUNT + 1):
        scene = f"rgbw_{index:03d}_halfres"
        rgbwfuse.write_bin(directory / f"ref/img/{scene}.bin", target + index)
        rgbwfuse.write_profile(directory / f"ref/imgInfo/{scene}.xml", PROFILE)
        for gain in GAINS:
            rgbwfuse.write_bin(directory / f"res/{scene}_{gain}db.bin", prediction + gain)
    return directory


@pytest.fixture(scope="module")
def meta_scorer():
    scorer = rgbwfuse.Scorer(device="cpu")
    key = scorer.compute_key()
    scorer.device, scorer._network, scorer.compute_key = META, copy.deepcopy(scorer._network).to(META), lambda: key
    scorer.render_frame(make_synthetic_pair(32, 48)[0], PROFILE, rgbwfuse.read_sensor("fusion"))  # uploads DemosaicNet
    return scorer


def test_score_uploads_integers_once_and_reads_back_only_the_scores(platform, meta_scorer, empty_cache):
    with TransferRecorder() as transfers, OperatorRecorder() as operators:
        result = rgbwfuse.score(platform / "res", platform / "ref", scorer=meta_scorer, skip_cfa_check=True)
    frame_uploads = [(torch.uint16, 32 * 48), (torch.float32, 3), (torch.float32, 9)]  # raw values, gains and CCM
    assert len(result.frames) == SCENE_COUNT * len(GAINS)
    assert transfers.uploads == frame_uploads * SCENE_COUNT * (1 + len(GAINS))
    assert transfers.read_back_shapes == [(len(GAINS), 4)] * SCENE_COUNT
    assert get_mixed_device_operators(operators) == {"aten._to_copy.default"}


def test_a_frame_of_several_tiles_has_one_read_back(meta_scorer):
    with TransferRecorder() as transfers, OperatorRecorder() as operators:
        meta_scorer.score(*make_synthetic_pair(32, 2100), PROFILE)
    assert transfers.read_back_shapes == [(1, 4)]
    assert get_mixed_device_operators(operators) == {"aten._to_copy.default"}


@pytest.mark.parametrize("demosaic", DEMOSAIC_NAMES)
def test_a_render_stays_on_its_device(demosaic):
    raw = upload_image(make_synthetic_pair(32, 48)[0], META)
    with OperatorRecorder() as operators:
        rgb = render_batch(raw, *upload_profile(PROFILE, META), rgbwfuse.BayerPattern.RGGB, LEVELS, demosaic)
    assert (rgb.device, rgb.dtype, rgb.shape) == (META, torch.uint8, (1, 3, 32, 48))
    assert get_mixed_device_operators(operators) <= {"aten._to_copy.default"}


def test_the_next_scene_is_read_during_the_computation(platform, monkeypatch):
    scorer, is_last_file_read, overlaps = rgbwfuse.Scorer("none", device="cpu"), threading.Event(), []
    read_raw_values, measure = evaluation.read_raw_values, scorer.measure

    def read_and_signal(file, *arguments):
        if f"{SCENE_COUNT:03d}_halfres_{GAINS[-1]}db" in str(file):
            is_last_file_read.set()
        return read_raw_values(file, *arguments)

    def wait_and_measure(*arguments):
        overlaps.append(is_last_file_read.wait(timeout=20))
        return measure(*arguments)

    monkeypatch.setattr(evaluation, "read_raw_values", read_and_signal)
    monkeypatch.setattr(scorer, "measure", wait_and_measure)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)  # so that the scenes are scored one after another
    rgbwfuse.score(platform / "res", platform / "ref", scorer=scorer, cache=False, skip_cfa_check=True)
    assert overlaps == [True] * SCENE_COUNT


def test_an_error_of_the_reader_reaches_the_caller_in_any_task_order(platform, monkeypatch):
    def raise_read_error(file, *arguments):
        raise rgbwfuse.RgbwError(f"{file}: was removed")

    def map_in_reverse(function, items, *arguments):
        """Start the last task first, and raise the exception of the lowest index, as the thread pool may."""
        with ThreadPoolExecutor(1) as executor:
            futures = [executor.submit(function, item) for item in reversed(items)]
        return [future.result() for future in reversed(futures)]

    monkeypatch.setattr(evaluation, "read_raw_values", raise_read_error)
    monkeypatch.setattr(evaluation, "map_frames", map_in_reverse)
    with pytest.raises(rgbwfuse.RgbwError, match=r"001_halfres_24db\.bin: was removed"):
        rgbwfuse.score(platform / "res", platform / "ref", scorer=rgbwfuse.Scorer("none"), skip_cfa_check=True)
