"""Runs the scoring program from the rgbwfuse wheel beside this file: launch.py INPUT OUTPUT."""

import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from install import install_libraries, unpack_wheel

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        requirements = unpack_wheel(directory)
        # An image built from the Dockerfile has rgbwfuse and its libraries. A plain image fetches them on each run.
        if not find_spec("rgbwfuse"):
            install_libraries(requirements, directory)
        sys.path.insert(0, directory)
        from rgbwfuse.scoring.hosting import run_platform

        sys.exit(run_platform(sys.argv[1:], Path(__file__).resolve().parent))
