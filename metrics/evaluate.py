"""The scoring program for CodaLab and Codabench, where rgbwfuse is installed: evaluate.py INPUT OUTPUT."""

import sys
from pathlib import Path

from rgbwfuse.scoring.hosting import run_platform

if __name__ == "__main__":
    sys.exit(run_platform(sys.argv[1:], Path(__file__).parent))
