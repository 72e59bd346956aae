"""Draw the manual's two images from scikit-image's photograph of an astronaut (NASA, public domain)."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from skimage import data

import rgbwfuse
from rgbwfuse.formats.image import encode_image
from rgbwfuse.simulation.capture import simulate_from_photo, to_linear

ROOT = Path(__file__).resolve().parents[1]


def save(path: str, panels: list[np.ndarray]) -> None:
    spaced = [np.pad(panel[20:320, 80:380], ((0, 0), (3, 3), (0, 0)), constant_values=255) for panel in panels]
    (ROOT / path).write_bytes(encode_image(np.hstack(spaced)))


rng, noise = np.random.default_rng(1), rgbwfuse.read_noise("mipi").at(42)
light = cv2.resize(to_linear(data.astronaut()), None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC)
scene = simulate_from_photo(light, rgbwfuse.read_sensor("fusion"), rng)
bayer, white = (noise.sample(plane, rng) for plane in scene.base_planes)
save(
    "docs/before-after.png",
    [rgbwfuse.render(frame, scene.profile) for frame in (bayer, rgbwfuse.fuse(bayer, white), scene.truth)],
)

identity_profile = rgbwfuse.ColorProfile()
stages = [
    rgbwfuse.render(scene.truth, value)
    for value in (identity_profile, replace(scene.profile, matrix=identity_profile.matrix), scene.profile)
]
save("isp/stages.png", [np.dstack([rgbwfuse.render_white(scene.truth)] * 3), *stages])
