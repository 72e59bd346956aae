"""A simulated 12-bit RGBW camera, for the tests of dump formats and black levels."""

from pathlib import Path

import numpy as np

import rgbwfuse
from rgbwfuse import Cell, DumpFormat, NoiseModel

CELL = "WBWG/BWGW/WGWR/GWRW"
WIDTH, HEIGHT = 128, 96
BLACK, WHITE = 256, 4095
NOISE = NoiseModel(2, 40)
RAW12 = DumpFormat((WIDTH, HEIGHT), "raw12")
RAW12_OPTIONS = ("--size", f"{WIDTH}x{HEIGHT}", "--packing", "raw12")
RESPONSE = np.array([0.3, 0.5, 0.25, 1])  # R, G, B, W
CHANNEL_BLACK = {"R": 264, "G": 256, "B": 272, "W": 248}
SWEEP_LIGHTS = {"dark": 0, "1": 100, "2": 600, "3": 1500, "4": 2800, "5": 9000}


def tile_channels(values, cell=CELL):
    """Return the frame in which each pixel has the value of its channel in the mapping `values`."""
    return np.array([values.get(name, 0) for name in "RGBW"], float)[Cell.parse(cell).tiled(HEIGHT, WIDTH)]


def simulate_capture(light=150, black=BLACK, seed=0, cell=CELL, noise=NOISE, is_white=False):
    """Return a noisy frame of `light` DN in white pixels. `light` and `black` are numbers or arrays."""
    response = np.ones((HEIGHT, WIDTH)) if is_white else RESPONSE[Cell.parse(cell).tiled(HEIGHT, WIDTH)]
    signal = (light * response).astype(np.float32)
    noisy = noise.add_to(signal, np.random.default_rng(seed), 0) + black
    return noisy.round().clip(0, WHITE).astype(np.uint16)


def write_sweep(directory, lights=SWEEP_LIGHTS, gain=24, encode=RAW12.pack, name="{index}_{gain}db.raw", **capture):
    for level_index, (level, light) in enumerate(lights.items()):
        Path(directory, level).mkdir(parents=True, exist_ok=True)
        for index in range(2):
            raw_values = simulate_capture(light, seed=(gain, level_index, index), **capture)
            Path(directory, level, name.format(index=index, gain=gain)).write_bytes(encode(raw_values))
    return directory


def write_camera_file(path="camera.toml", extra=""):
    Path(path).write_text(f'cell = "{CELL}"\nblack = {BLACK}\nwhite = {WHITE}\n{extra}')
    return path


def compute_channel_errors(fused, black=BLACK, light=150):
    """Return the mean error in DN at the four sites of a BGGR frame that was fused from uniform `light`."""
    error = fused - black - light * RESPONSE[Cell.parse("BGGR").tiled(*fused.shape)]
    return np.array([error[row::2, column::2].mean() for row in (0, 1) for column in (0, 1)])


def read_result(path):
    return rgbwfuse.read_bin(path, rgbwfuse.Sensor("BGGR", 0, 65535))
