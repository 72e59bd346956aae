"""Generate images with content that photographs lack: text, charts, fabric and hard edges."""

import string

import cv2
import numpy as np

from rgbwfuse.arrays import Array, RgbImage
from rgbwfuse.sensor.color import GAMMA
from rgbwfuse.simulation.motion import sample_log_uniform

_PANEL_SIZE, _PANELS_PER_ROW = 512, 3
_LETTERS = list(string.ascii_letters + string.digits + "      .,-")


def _sample_color(rng: np.random.Generator, low: float = 10, high: float = 250) -> list[float]:
    return list((rng.uniform(low, high) * np.exp(rng.normal(0, rng.choice([0.03, 0.2, 0.6]), 3))).clip(0, 255))


def _draw_text(canvas: Array, rng: np.random.Generator) -> None:
    background, foreground = (_sample_color(rng, 150), _sample_color(rng, 10, 100))[:: rng.choice([1, 1, -1])]
    canvas[:] = background
    top = 0
    while top < _PANEL_SIZE:
        scale = float(np.exp(rng.uniform(-0.7, 1.1)))
        top += int(scale * 30)
        line, weight = "".join(rng.choice(_LETTERS, 70)), max(1, round(scale * rng.uniform(1, 3)))
        color = foreground if rng.random() < 0.8 else _sample_color(rng)
        cv2.putText(canvas, line, (0, top), int(rng.integers(5)), scale, color, weight, cv2.LINE_AA)


def _draw_dead_leaves(canvas: Array, rng: np.random.Generator) -> None:
    base, spread = np.array(_sample_color(rng, 80, 200)), rng.uniform(0.2, 1)
    for size in np.sort(rng.uniform(3, 14) / np.sqrt(rng.uniform(0.001, 1, rng.integers(30, 1200))))[::-1]:
        center, color = rng.uniform(0, _PANEL_SIZE, 2), (base + spread * (_sample_color(rng) - base)).tolist()
        if rng.random() < 0.5:
            cv2.circle(canvas, center.astype(int).tolist(), int(size), color, -1, cv2.LINE_AA)
        else:
            corners = (center + rng.normal(0, size, (3, 2))).astype(np.int32)
            cv2.fillConvexPoly(canvas, corners, color, cv2.LINE_AA)


def _draw_chart(canvas: Array, rng: np.random.Generator) -> None:
    for _ in range(rng.integers(5, 60)):
        start, end = rng.integers(-50, _PANEL_SIZE + 50, (2, 2)).tolist()
        draw = (cv2.rectangle, cv2.line)[rng.integers(2)]
        filled = draw is cv2.rectangle and rng.random() < 0.6
        draw(canvas, start, end, _sample_color(rng), -1 if filled else int(rng.integers(1, 8)), cv2.LINE_AA)


def _draw_grating(canvas: Array, rng: np.random.Generator) -> None:
    y, x = np.mgrid[:_PANEL_SIZE, :_PANEL_SIZE] - rng.uniform(0, _PANEL_SIZE, (2, 1, 1))
    period = np.exp(rng.uniform(0.9, 3.2))
    phases = (x / period, np.arctan2(y, x) * 300 / period, (x * x + y * y) / (800 * period))
    wave = np.sin(2 * np.pi * phases[rng.choice([0, 0, 1, 2, 2])])
    if rng.random() < 0.25:
        wave *= np.sin(2 * np.pi * y / period)
    weight = (0.5 + wave * rng.choice([0.5, rng.uniform(0.1, 1.5)])).clip(0, 1)[..., None]
    light = np.array(_sample_color(rng, 80))
    dark = light * rng.uniform(0.1, 0.9) if rng.random() < 0.7 else np.array(_sample_color(rng))
    gamma = rng.choice([1, GAMMA])  # the wave is in display values or in linear light
    canvas[:] = (weight * light**gamma + (1 - weight) * dark**gamma) ** (1 / gamma)


def _generate_panel(rng: np.random.Generator) -> Array:
    canvas = np.full((_PANEL_SIZE, _PANEL_SIZE, 3), _sample_color(rng), np.uint8)
    draw_functions = _draw_text, _draw_text, _draw_dead_leaves, _draw_chart, _draw_chart, _draw_grating, _draw_grating
    draw_functions[rng.integers(len(draw_functions))](canvas, rng)
    angle = rng.normal(0, 3) + rng.choice([0, 0, 90, rng.uniform(0, 180)])
    rotation = cv2.getRotationMatrix2D((_PANEL_SIZE / 2, _PANEL_SIZE / 2), angle, 1)
    image: Array = cv2.warpAffine(
        canvas.astype(np.float32), rotation, canvas.shape[:2], flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT
    ).clip(0)
    for grid_size, strength in ((3, 0.15), (int(rng.integers(30, 200)), 0.04 * rng.random())):
        shading = np.exp(rng.normal(0, strength, (grid_size, grid_size))).astype(np.float32)
        image = image * cv2.resize(shading, (_PANEL_SIZE, _PANEL_SIZE), interpolation=cv2.INTER_CUBIC)[..., None]
    blurred = cv2.GaussianBlur(image * image, (0, 0), sample_log_uniform((0.3, 1.4), rng))
    return np.sqrt(blurred).clip(0, 255).astype(np.uint8)


def generate_test_chart(rng: np.random.Generator) -> RgbImage:
    """Return a 1536x1536 image of nine random panels."""
    rows = [np.hstack([_generate_panel(rng) for _ in range(_PANELS_PER_ROW)]) for _ in range(_PANELS_PER_ROW)]
    return np.vstack(rows)
