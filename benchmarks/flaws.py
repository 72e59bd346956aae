"""The model card's PSNR under sensor artifacts, for each of METHODS with default options.

CASES is the output of make_sensor_cases.py: a dataset for each flaw, all of the same scenes.
"""

import tempfile
from pathlib import Path

import click
from common import print_rows

import rgbwfuse

_CLIPPED = rgbwfuse.read_sensor("fusion").with_levels(rgbwfuse.RawLevels(0, 959))
_CASE_OPTIONS = {"plain": {}, "hot": {}, "rows": {}, "clipped": {"sensor": _CLIPPED}, "low": {"gains": [12]}}


@click.command(help=__doc__)
@click.argument("cases", type=Path)
@click.argument("methods", nargs=-1, required=True)
def main(cases: Path, methods: tuple[str, ...]) -> None:
    def measure_psnr(method: str, case: str) -> str:
        with tempfile.TemporaryDirectory() as out:
            rgbwfuse.fuse_dataset(cases / case, out, method, **_CASE_OPTIONS[case])
            return f"{rgbwfuse.score(out, cases / case, scorer=scorer, **_CASE_OPTIONS[case]).mean['PSNR']:.2f}"

    scorer = rgbwfuse.Scorer("none")
    print_rows(
        [{"Method": method, **{case: measure_psnr(method, case) for case in _CASE_OPTIONS}} for method in methods]
    )


if __name__ == "__main__":
    main()
