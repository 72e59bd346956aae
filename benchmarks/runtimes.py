"""Time our `fuse` against ONNX Runtime and OpenVINO on the float32 export of METHOD: lite, or a checkpoint of it.

Each takes and returns raw values, is given the noise, and has as many threads as torch. OpenVINO is timed if it is
installed; its default precision is bfloat16 where the CPU has that.
"""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import click
import numpy as np
import torch
from common import make_noisy_frame, measure_seconds, print_rows

import rgbwfuse
from rgbwfuse.cli.common import configure_process, parse_size
from rgbwfuse.onnx.session import read_onnx, start_session

GAIN = 42
Runtime = Callable[[dict[str, np.ndarray]], np.ndarray]


def load_onnx_runtime(path: Path) -> dict[str, Runtime]:
    session = start_session(read_onnx(path), torch.get_num_threads())
    return {"ONNX Runtime": lambda inputs: session.run(None, inputs)[0]}


def load_openvino_runtimes(path: Path, shapes: dict[str, list[int]]) -> dict[str, Runtime]:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # importing it would send an event
    os.environ["CI"] = "true"  # the opt-out of its older releases
    import openvino

    core, runtimes = openvino.Core(), {}
    model = core.read_model(path)
    model.reshape(shapes)  # it is fastest at one fixed size
    for name, hint in (("float32", {"INFERENCE_PRECISION_HINT": "f32"}), ("default", {})):
        compiled = core.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": torch.get_num_threads(), **hint})
        used = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        runtimes[f"OpenVINO, {name} ({used})"] = lambda inputs, run=compiled: run(inputs, share_outputs=True)[0]
    return runtimes


def build_inputs(frame: rgbwfuse.RgbwFrame) -> dict[str, np.ndarray]:
    noise = frame.noise.rescaled(1 / frame.levels.span)
    planes = {name: frame.levels.to_unit(getattr(frame, name))[None, None] for name in ("bayer", "white")}
    return planes | {"noise": np.float32([[noise.shot, noise.read]])}


def fuse_in_runtime(runtime: Runtime, frame: rgbwfuse.RgbwFrame) -> np.ndarray:
    return frame.levels.to_codes(runtime(build_inputs(frame))[0, 0])


@click.command(help=__doc__)
@click.argument("method", default="lite")
@click.option("--frame", "size", default="1800x1200", callback=parse_size, metavar="WxH")
@click.option("--rounds", default=9, help="In each, every runtime takes one turn.")
def main(method: str, size: tuple[int, int], rounds: int) -> None:
    configure_process()
    frame = make_noisy_frame(*size, GAIN).with_noise(rgbwfuse.read_noise("mipi").at(GAIN))
    with tempfile.TemporaryDirectory() as temporary:
        path = Path(temporary, "model.onnx")
        rgbwfuse.export(method, path)
        runtimes = load_onnx_runtime(path)
        if find_spec("openvino"):
            runtimes |= load_openvino_runtimes(
                path, {name: list(value.shape) for name, value in build_inputs(frame).items()}
            )
    cases = {"rgbwfuse": partial(rgbwfuse.fuse, frame, method=rgbwfuse.load_fuser(method, device="cpu"))}
    cases |= {name: partial(fuse_in_runtime, runtime, frame) for name, runtime in runtimes.items()}
    results = {name: work().astype(int) for name, work in cases.items()}  # which warms each up, too
    times = np.median([[measure_seconds(work) for work in cases.values()] for _ in range(rounds)], 0)
    print_rows(
        [
            {
                "Runtime": name,
                "Seconds": f"{time:.3f}",
                "Times ours": f"{time / times[0]:.2f}",
                "Largest difference, DN": int(np.abs(results[name] - results["rgbwfuse"]).max()),
            }
            for name, time in zip(cases, times, strict=True)
        ]
    )


if __name__ == "__main__":
    main()
