"""Installs the rgbwfuse wheel beside this file and its libraries, without CUDA: install.py DIRECTORY."""

import re
import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

TORCH_INDEX = "https://download.pytorch.org/whl/cpu"  # PyPI's torch brings gigabytes of CUDA libraries


def unpack_wheel(directory: str) -> list[str]:
    """Unpack rgbwfuse into an empty directory, and return what it requires."""
    shutil.unpack_archive(next(Path(__file__).parent.glob("rgbwfuse-*.whl")), directory, "zip")
    (package,) = distributions(name="rgbwfuse", path=[directory])
    return [line for line in package.requires or () if "extra ==" not in line]


def install_libraries(requirements: list[str], directory: str, torch_index: str = TORCH_INDEX) -> None:
    """Install into `directory`. Compiling every module ahead would take longer than compiling those that are used."""
    by_name = {re.split(r"[^\w.-]", line)[0]: line for line in requirements}
    torch = by_name["torch"]
    lpips = by_name["lpips"]  # only its weights are used, and its requirements would bring PyPI's torch
    others = [line for line in requirements if line not in (torch, lpips)]  # a name may have a line for each Python
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-cache-dir", "--upgrade"]
    for arguments in (["--index-url", torch_index, torch], ["--no-deps", lpips], others):
        subprocess.run([*pip, "--target", directory, *arguments], check=True)


if __name__ == "__main__":
    install_libraries(unpack_wheel(sys.argv[1]), sys.argv[1])
