"""The sample photographs that scikit-image installs."""

from importlib.metadata import distribution
from pathlib import Path


def locate_sample_photos(*names: str) -> list[Path]:
    """Return the paths of the files `names`, such as "coffee.png". Their directory varies between releases."""
    package = distribution("scikit-image")
    files = {file.name: file for file in package.files or () if file.parent.name == "data"}
    return [Path(str(package.locate_file(files[name]))) for name in names]
