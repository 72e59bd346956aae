"""The `imgInfo` XML that holds a scene's white balance and color matrix."""

import re
from xml.etree import ElementTree

from rgbwfuse.errors import ErrorCollector, RgbwError, prefix_errors
from rgbwfuse.formats.camera_raw import RAW_SUFFIXES, read_raw_profile
from rgbwfuse.sensor.color import ColorProfile
from rgbwfuse.storage.atomic_write import write_file
from rgbwfuse.storage.files import File, PathLike

MAX_XML_BYTES = 2**20
_ELEMENT_NAMES = ("r_gain", "b_gain", *(f"ccm_{row}{column}" for row in range(3) for column in range(3)))
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


class _NoDoctypeBuilder(ElementTree.TreeBuilder):
    def doctype(self, name: str, pubid: str, system: str) -> None:
        raise RgbwError("has a DOCTYPE, which an imgInfo file may not; remove it")


def read_profile(source: File | PathLike) -> ColorProfile:
    """Read a scene's white balance and color matrix.

    Args:
        source: An XML file with the elements `r_gain`, `b_gain` and `ccm_00` to `ccm_22`, or a camera raw.

    Example:
        >>> read_profile("scene.xml").ccm.shape
        (3, 3)
    """
    file = File.of(source)
    if file.suffix in RAW_SUFFIXES:
        return read_raw_profile(file)
    content = file.read(MAX_XML_BYTES)
    with prefix_errors(file, ElementTree.ParseError, ValueError, LookupError, cause="is not valid XML"):
        root = ElementTree.fromstring(content.lstrip(b" \t\r\n"), ElementTree.XMLParser(target=_NoDoctypeBuilder()))
        texts_by_name: dict[str, list[str]] = {name: [] for name in _ELEMENT_NAMES}
        for node in root.iter():
            texts_by_name.get(node.tag.rpartition("}")[2].lower(), []).append((node.text or "").strip())
        errors = ErrorCollector()
        for name, texts in texts_by_name.items():
            if len(texts) != 1:
                errors.append(f"<{name}> is {'repeated' if texts else 'missing'}")
            elif not _NUMBER.fullmatch(texts[0]):
                errors.append(f"<{name}> holds {texts[0][:40]!r}, not a number such as 1.451")
        errors.raise_if_any()
        r_gain, b_gain, *ccm = (float(texts[0]) for texts in texts_by_name.values())
        return ColorProfile(r_gain, b_gain, (tuple(ccm[:3]), tuple(ccm[3:6]), tuple(ccm[6:])))


def encode_profile(profile: ColorProfile) -> bytes:
    values = (profile.r_gain, profile.b_gain, *(value for row in profile.matrix for value in row))
    elements = "".join(f"<{name}>{value!r}</{name}>" for name, value in zip(_ELEMENT_NAMES, values, strict=True))
    return f"<imgInfo>{elements}</imgInfo>\n".encode()


def write_profile(path: PathLike, profile: ColorProfile) -> None:
    """Write a scene's white balance and color matrix as XML.

    Args:
        path: Where to write. Any file there is replaced.
        profile: The white balance gains and the color matrix.

    Example:
        >>> write_profile("warm.xml", ColorProfile(r_gain=1.2, b_gain=2.5))
        >>> read_profile("warm.xml").b_gain
        2.5
    """
    write_file(path, encode_profile(profile))
