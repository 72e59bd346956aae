"""The table of shipped weights by method and task. Adding a file to weights/ adds it to the table."""

from pathlib import Path

WEIGHTS_DIRECTORY = Path(__file__).with_name("weights")
BAYER_TASK = "bayer"  # denoising a Bayer frame whose white frame is absent or constant
_TASK_SUFFIXES = {"fusion": "", BAYER_TASK: "-bayer", "rgbw-remosaic": "-remosaic", "quad-remosaic": "-quad"}


def find_pretrained_weights(method: str) -> dict[str, Path]:
    """Return the shipped checkpoints of `method` by task, which is empty if it has none."""
    shipped = {path.stem: path for path in WEIGHTS_DIRECTORY.glob("*.safetensors")}
    return {task: shipped[method + suffix] for task, suffix in _TASK_SUFFIXES.items() if method + suffix in shipped}
