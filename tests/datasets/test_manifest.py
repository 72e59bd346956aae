"""`frames.csv` reads the same however a spreadsheet saves it, and an ambiguous one is an error."""

import pytest

from rgbwfuse import RgbwError, read_dataset
from rgbwfuse.datasets.manifest import encode_manifest, read_manifests
from rgbwfuse.errors import ErrorCollector
from rgbwfuse.storage.files import list_files

HEADER = "path,white_path,clip,gain_db\n"
EXPECTED_ROWS = [("raw/b2.raw", "raw/c2.raw", "é 1", 6.5), ("raw/b1.raw", "raw/c1.raw", "é 1", 24)]


@pytest.fixture
def read_rows(tmp_path):
    """Return a function that saves its argument as `frames.csv` and returns the parsed rows."""
    (tmp_path / "raw").mkdir()
    for stem in ("b1", "b2", "c1", "c2"):
        (tmp_path / f"raw/{stem}.raw").write_bytes(b"1234")

    def read(text, encoding="utf-8"):
        (tmp_path / "frames.csv").write_bytes(text.encode(encoding))
        rows = read_manifests(list_files(tmp_path, ErrorCollector()))
        return [("/".join(row.path.parts), "/".join(row.white_path.parts), row.clip, row.gain) for row in rows]

    return read


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "raw/b2.raw,raw/c2.raw,é 1,6.5\nraw/b1.raw,raw/c1.raw,é 1,24",
        "\ufeffpath;white_path;clip;gain_db\r\nraw\\b2.raw;raw\\c2.raw;é 1;6,5\r\nraw\\b1.raw;raw\\c1.raw;é 1;24,0\r\n",
        "Gain (dB)\tClip\tWhite Path\tPATH\r6.5 dB\tÉ 1\traw/c2.raw\traw/b2.raw\r"
        "2.4E+01\te\u0301 1\traw/c1.raw\traw/b1.raw",
        "sep=,\nMy captures,,,\n,,,\npath, white_path, clip, gain_db, notes,\n"
        '"./raw/b2.raw", raw/c2.raw , é 1,"6,5","a, b",\n\nraw/b1.raw,raw/c1.raw,é 1,+24\n,,,\n',
    ],
    ids=["plain", "european", "tabs", "decorated"],
)
def test_spreadsheet_forms_read_the_same(text, read_rows):
    assert read_rows(text) == EXPECTED_ROWS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file\nraw/b1.raw", "no header row with a `path` column"),
        (HEADER, "lists no frames"),
        ("path,gain\nraw/b1.raw,24", "has a column `gain` but no `gain_db`"),
        ("path,whte_path\nraw/b1.raw,raw/c1.raw", "`whte_path` but no `white_path`"),
        ("path,clip,Clip\nraw/b1.raw,a,b", "`clip` 2 times"),
        ("path,gain_db\nraw/b1.raw,6,5", "line 2: has more cells than the header"),
        ("path,gain_db,,\nraw/b1.raw,6,5,", "line 2: has more cells than the header"),
        ("path;gain_db\nraw/b1.raw;1,000", "'1,000' is not a gain"),
        ("path,gain_db\nraw/b1.raw,-3", "line 2: a gain must lie between"),
        ("path,gain_db\nraw/b1.raw,6\nraw/b2.raw,", "line 3: gain_db is empty"),
        ("path,clip\nraw/b1.raw,a\nraw/b2.raw,", "line 3: clip is empty"),
        ("path,clip\nraw/b1.raw,a\nraw/b2.raw,a\0", "control character"),
        ("path,clip\n,a", "line 2: path is empty"),
        ("path\nraw/b3.raw", "line 2: 'raw/b3.raw' is not a file"),
        ("path\nraw/b1.raw\nraw/../raw/b1.raw", "already listed on line 2"),
    ],
)
def test_an_invalid_manifest_names_the_cause(text, cause, read_rows):
    with pytest.raises(RgbwError, match=r"frames\.csv") as error:
        read_rows(text)
    assert cause in str(error.value)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_an_error(encoding, read_rows):
    with pytest.raises(RgbwError, match="CSV UTF-8"):
        read_rows(HEADER + "raw/b1.raw,raw/c1.raw,é,24", encoding)


def test_an_encoded_manifest_lists_the_same_frames(dataset, tmp_path):
    records = read_dataset(dataset).records
    for name in ("input", "GT_bayer"):
        (tmp_path / name).symlink_to(dataset / name)
    (tmp_path / "frames.csv").write_text(encode_manifest(records))
    actual = [(record.white_path.parts, record.gain, record.index) for record in read_dataset(tmp_path).records]
    assert actual == [(record.white_path.parts, record.gain, index) for index, record in enumerate(records)]
