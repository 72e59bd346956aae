"""The self-reported costs in a submission's readme."""

import pytest

from rgbwfuse.scoring.columns import DEVICE, MULTIPLY_ADDS, PARAMETERS, RUNTIME
from rgbwfuse.scoring.costs import read_cost
from rgbwfuse.storage.files import File

FUSED_README = (
    "Runtime per image [s] : 0.240\nCPU[1] / GPU[0] : 1\nParameters : 976232\nMultiply-adds per pixel : 26376\n"
    "Other description : fused with rgbwfuse\n"
)


@pytest.fixture
def messages(monkeypatch):
    logged = []
    monkeypatch.setattr("rgbwfuse.progress.log.info", lambda text, *values: logged.append(text % values))
    return logged


def read_readme_cost(directory, *texts):
    for index, text in enumerate(texts):
        (directory / f"{index}.txt").write_bytes(text.encode() if isinstance(text, str) else text)
    return read_cost([File.of(directory / f"{index}.txt") for index in range(len(texts))])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_readme_is_utf8_with_or_without_a_bom(tmp_path, encoding):
    text = (FUSED_README + "Équipe").replace("\n", "\r\n")
    expected = {RUNTIME: 0.24, DEVICE: "CPU", PARAMETERS: 976232, MULTIPLY_ADDS: 26376}
    assert read_readme_cost(tmp_path, text.encode(encoding)) == expected


@pytest.mark.parametrize(
    ("line", "seconds"),
    [
        ("RUNTIME  per\tImage[s]:2", 2),
        ("Runtime per image [s] : 240ms", 0.24),
        ("Runtime per image (ms) = 1.5e2", 0.15),
        ("Runtime per image: 2 min", 120),
        ("Runtime per image [s]\uff1a\uff10.5", 0.5),
        *(
            (f"Runtime per image [s] : {value}", None)
            for value in (
                "1,234",
                "0,240",
                "12,5 s",
                "1.234,5",
                "0.2-0.4",
                "0.2 (GPU), 9 (CPU)",
                "<1",
                "-1",
                "nan",
                "1e999",
                "30 fps",
                "0",
            )
        ),
        ("Runtime per image : 240", None),
        ("Runtime per image [s] : 1\nRuntime per image [s] : 2", None),
        ("Runtime per image [s] : 1\nRuntime per image [s] : about 2", None),
        (bytes(2**20 + 1), None),
    ],
    ids=lambda value: ascii(value)[:50],
)
def test_a_runtime_is_read_only_if_it_is_unambiguous(tmp_path, line, seconds):
    assert read_readme_cost(tmp_path, line).get(RUNTIME) == (seconds and pytest.approx(seconds))


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252", "gbk"])
def test_another_encoding_is_reported_and_omitted(tmp_path, encoding, messages):
    assert read_readme_cost(tmp_path, (FUSED_README + "équipe").encode(encoding)) == {}
    assert "0.txt: is not UTF-8 text" in messages[0]


@pytest.mark.parametrize("line", ["runtime per image [s] : 1,234", "parameters : 976,232", "parameters : 976.232"])
def test_an_ambiguous_number_is_reported_and_omitted(tmp_path, line, messages):
    assert read_readme_cost(tmp_path, line) == {}
    assert f'0.txt: "{line}": expected one value' in messages[0]


def test_the_device_follows_the_labels_codes(tmp_path):
    lines = ["cpu[1]/gpu[0]:0", "CPU[1] / GPU[0] : gpu", "CPU[0] / GPU[1] : 0", "CPU[1] / GPU[0] : 1/0"]
    assert [read_readme_cost(tmp_path, line).get(DEVICE) for line in lines] == ["GPU", "GPU", "CPU", None]


def test_a_value_on_which_readmes_disagree_is_omitted(tmp_path):
    assert read_readme_cost(tmp_path, FUSED_README, "Runtime per image [s] : 9\nParameters : 976232").keys() == {
        DEVICE,
        PARAMETERS,
        MULTIPLY_ADDS,
    }
