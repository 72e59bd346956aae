import ast
import re

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "rgbwfuse"
# Each layer may import those after it.
LAYERS = [
    *("cli", "api", "workflows", "challenge", "training", "report", "scoring", "inference", "onnx", "calibration"),
    *("simulation", "datasets", "networks", "isp", "metrics", "kernels", "runtime", "formats", "storage"),
    *("estimation", "sensor", "progress", "arrays", "errors"),
]
MODULES = [path for path in sorted(PACKAGE.rglob("*.py")) if not path.name.startswith("__") or path.parent != PACKAGE]


def test_imports_point_down():
    upward = []
    for path in MODULES:
        layer_index = LAYERS.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom | ast.Import):
                base = [node.module] if isinstance(node, ast.ImportFrom) else []
                for parts in (".".join([*base, alias.name]).split(".") for alias in node.names):
                    if (
                        parts[0] == "rgbwfuse"
                        and layer_index
                        and (len(parts) == 1 or LAYERS.index(parts[1]) < layer_index)
                    ):
                        upward.append(f"{path.relative_to(PACKAGE)} imports {'.'.join(parts)}")
    assert not upward


def test_the_manual_lists_the_layers_in_that_order():
    listed = re.findall(r"^\| `(\w+)/`", (ROOT / "docs/architecture.md").read_text("utf-8"), re.MULTILINE)
    assert listed == LAYERS[:-3]


@pytest.mark.parametrize("number", [1023, 959, 0.0625, 0.125, 1.544, 12.19])
def test_only_the_presets_know_the_challenges_numbers(number):
    def contains_number(path):
        return any(getattr(node, "value", None) == number for node in ast.walk(ast.parse(path.read_text("utf-8"))))

    assert {path.name for path in MODULES if contains_number(path)} <= {"presets.py"}
