"""Backbone downloads, against a mock server on the loopback interface."""

import hashlib
import io
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import safetensors.torch
import torch
from huggingface_hub import constants

from rgbwfuse.metrics import backbones
from rgbwfuse.metrics.backbones import BackboneUnavailable, locate_alexnet
from tests.support import run_cli_expecting_error

TENSORS = {"features.0.bias": torch.zeros(64)}
torch.save(TENSORS, _stream := io.BytesIO())
FILES = {"pth": _stream.getvalue(), "safetensors": safetensors.torch.save(TENSORS)}


class MockHub(BaseHTTPRequestHandler):
    """Answers each request with the next of `server.responses`, and then with the complete file."""

    def do_GET(self):
        self.server.request_count += 1
        response = self.server.responses.pop(0) if self.server.responses else 200
        content = b"<html>Log in</html>" if response == "html" else FILES[self.path.rpartition(".")[2]]
        if response != "stall before headers":
            self.send_response(response if isinstance(response, int) else 200)
            self.send_header("Content-Length", str(len(content)))
            self.send_header("Location", self.path)
            self.end_headers()
            self.wfile.write(content[:9] if response in ("stall in body", "truncated") else content)
        if str(response).startswith("stall"):
            self.server.test_finished.wait(60)

    def log_message(self, *arguments):
        """Suppress the access log."""


@pytest.fixture
def set_port(monkeypatch, tmp_path):
    """Empty the caches, and return a function that directs both downloads to a loopback port."""
    monkeypatch.delenv("RGBWFUSE_ALEXNET")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "huggingface"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    huggingface_hub.close_session()  # a session caches the proxy settings

    def set_urls(port):
        root, checksum = f"http://127.0.0.1:{port}", hashlib.sha256(FILES["pth"]).hexdigest()
        monkeypatch.setattr(backbones, "ALEXNET_URL", f"{root}/alexnet-{checksum[:8]}.pth")
        monkeypatch.setattr(huggingface_hub, "hf_hub_url", lambda repository, name: f"{root}/{repository}/{name}")

    yield set_urls
    huggingface_hub.close_session()


@pytest.fixture
def server(set_port):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHub) as mock:
        mock.responses, mock.request_count, mock.test_finished = [], 0, threading.Event()
        set_port(mock.server_port)
        threading.Thread(target=mock.serve_forever, args=(0.01,)).start()
        yield mock
        mock.test_finished.set()
        mock.shutdown()


@pytest.fixture
def offline(set_port):
    with socket.socket() as bound_socket:  # it does not listen, so connections fail
        bound_socket.bind(("127.0.0.1", 0))
        set_port(bound_socket.getsockname()[1])
        yield


@pytest.fixture(params=[locate_alexnet, backbones.locate_vgg], ids=["alex", "vgg"])
def locate(request):
    return request.param


@pytest.mark.parametrize("status", [429, 503, 302])
def test_a_transient_error_or_a_redirect_is_followed_by_the_download(status, server, locate):
    server.responses = [status]
    assert locate().read_bytes() in FILES.values()
    assert server.request_count == 2


def test_a_downloaded_file_is_cached(server, locate):
    assert locate() == locate()
    assert server.request_count == 1


@pytest.mark.parametrize("response", ["stall before headers", "stall in body", "truncated", "html", 404, 503])
def test_a_failed_download_is_reported_and_leaves_no_file(response, server, locate, monkeypatch, tmp_path):
    monkeypatch.setattr(backbones, "_READ_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(backbones, "_MAX_RETRIES", 0)
    server.responses = [response]
    with pytest.raises(BackboneUnavailable, match="timed out" if "stall" in str(response) else "lpips=none"):
        locate()
    assert not list((tmp_path / "hub/checkpoints").iterdir())


def test_an_incorrect_checksum_is_rejected(server, monkeypatch):
    monkeypatch.setattr(backbones, "ALEXNET_URL", f"http://127.0.0.1:{server.server_port}/alexnet-00000000.pth")
    with pytest.raises(BackboneUnavailable, match="SHA-256"):
        locate_alexnet()


def test_an_offline_machine_fails_within_seconds(offline, locate):
    start = time.monotonic()
    with pytest.raises(BackboneUnavailable, match="could not be downloaded"):
        locate()
    assert time.monotonic() - start < 6


def test_explicit_weights_are_not_downloaded(server, seeded_alexnet):
    assert locate_alexnet(seeded_alexnet) == seeded_alexnet
    assert server.request_count == 0


def test_score_fails_before_rendering_and_names_the_alternatives(dataset, submission, offline, renders):
    message = run_cli_expecting_error("score", submission, "--truth", dataset)
    assert all(option in message for option in ("--lpips-weights", "--lpips vgg", "--lpips none"))
    assert not renders
