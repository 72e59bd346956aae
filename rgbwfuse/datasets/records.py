"""The frame record: the files and the metadata of one input frame."""

from dataclasses import dataclass

from rgbwfuse.datasets.gains import Gain, format_gain
from rgbwfuse.errors import RgbwError
from rgbwfuse.storage.files import File


@dataclass(frozen=True)
class FrameRecord:
    """One input frame of a dataset, a directory of stills or a clip. `scene` and `gain` identify it and its result."""

    path: File | None  # the Bayer frame or the mosaic; None if only the white frame exists
    white_path: File | None
    scene: str
    gain: Gain
    is_pair: bool  # whether it is a binned pair, which needs both files
    directory: tuple[str, ...] = ()  # the parts that distinguish captures; a clip never spans two directories
    clip: str | None = None  # as a manifest declares it
    index: int | None = None  # among the rows of a manifest or the frames of a multi-frame file

    def __str__(self) -> str:
        return str(self.path or self.white_path)

    @property
    def files(self) -> list[File]:
        """The files that exist, the Bayer frame first."""
        return [file for file in (self.path, self.white_path) if file is not None]

    def check_complete(self) -> None:
        """Raise if one file of a binned pair is missing."""
        if self.is_pair and len(self.files) < 2:
            missing_plane = "DbinB" if self.path is None else "DbinC"
            raise RgbwError(f"scene {self.scene} has no {missing_plane} frame{format_gain(self.gain)}")
