"""A submission's scores, and the files that hold them."""

import json
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from rgbwfuse.formats.tables import encode_csv, list_columns
from rgbwfuse.storage.atomic_write import write_file

MEAN_FILE_NAMES = ("scores.txt", "scores.json")
SCORE_FILE_NAMES = (*MEAN_FILE_NAMES, "frames.csv")
_LABEL_COLUMNS = ("scene", "gain", "name")


@dataclass(frozen=True)
class Result:
    """The scores of one submission, from `score`, or of one directory of images, from `compare`.

    Args:
        frames: A row for each frame: its `scene` and its `gain` in dB (None where no name states one), or an image's
            `name`, and then its scores by name. PSNR is in dB, KLD in nats, and the others have no unit.
            A frame that follows another of its clip also has `Flicker`, in levels of 8-bit luma.

    Example:
        >>> result = rgbwfuse.score("submission.zip", "DATASET", scorer=rgbwfuse.Scorer("none"))
        >>> len(result.frames), list(result.mean), list(result.by_gain)
        (6, ['PSNR', 'SSIM', 'KLD'], [24, 42])
    """

    frames: list[dict[str, Any]]

    @property
    def mean(self) -> dict[str, float]:
        """Return each score's mean over the frames that have it, which for all but `Flicker` is every frame."""
        names = [name for name in list_columns(self.frames) if name not in _LABEL_COLUMNS]
        return {name: fmean(row[name] for row in self.frames if name in row) for name in names}

    @property
    def by_gain(self) -> dict[float, dict[str, float]]:
        """Return the means at each gain in dB. It is empty if the frames state no gain."""
        gains = sorted({row["gain"] for row in self.frames if row.get("gain") is not None})
        return {gain: Result([row for row in self.frames if row["gain"] == gain]).mean for gain in gains}

    def table(self) -> list[dict[str, Any]]:
        """Return the means as rows to print: all frames, then each gain."""
        gain_rows = [{"frames": f"{gain} dB", **mean} for gain, mean in self.by_gain.items()]
        return [{"frames": "all", **self.mean}, *gain_rows]

    def to_json(self) -> str:
        """Return the means as JSON in fixed-point notation, because hosting platforms read 1e-05 as text."""
        return "{" + ", ".join(f"{json.dumps(name)}: {value:.10f}" for name, value in self.mean.items()) + "}\n"

    def write_means(self, directory: Path) -> None:
        """Write `scores.txt` and `scores.json`."""
        text = "".join(f"{name}: {value:.10f}\n" for name, value in self.mean.items())
        write_file(directory / SCORE_FILE_NAMES[0], text)
        write_file(directory / SCORE_FILE_NAMES[1], self.to_json())

    def write(self, directory: Path) -> None:
        """Write the means, and `frames.csv`."""
        self.write_means(directory)
        write_file(directory / SCORE_FILE_NAMES[2], encode_csv(self.frames))
