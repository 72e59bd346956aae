"""The teams of the shared report, and helpers that read its page."""

from urllib.parse import urlencode

import numpy as np

import rgbwfuse
from rgbwfuse.runtime.scheduler import map_parallel

SCRIPT, LONG = "<img src=x onerror=alert(1)>", "Institute of Computational Imaging and Photography, run "
TEAMS = [LONG + "A", LONG + "B", "فريق 北京", SCRIPT]  # best first
BROKEN = "An entry whose upload was cut short on the last evening of the challenge"
NOISE_WEIGHTS = [0.1, 0.1001, 0.5, 0.9]
FIRST, SECOND = "rgbw_001_halfres", "rgbw_002_halfres"
PANE = "#panels .pane"


def format_url(page, **view):
    return f"{page.as_uri()}#{urlencode(view)}"


def render_frame(dataset, scene_name=FIRST, file=None):
    frames = rgbwfuse.read_dataset(dataset)
    scene = next(scene for scene in frames.scenes if scene.name == scene_name)
    # On one thread, as in a ranking. Torch rounds a rare value the other way when it fractions a layer among threads.
    codes = rgbwfuse.read_bin(file or scene.truth)
    return map_parallel(lambda frame: rgbwfuse.render(frame, scene.profile()), [codes, codes])[0]


def get_teams(browser):
    return browser.find_elements("#board td.team > :first-child")


class Screenshot:
    """Compares equal within an offset of two pixels, because Firefox scrolls by fractions of a pixel."""

    def __init__(self, image):
        self.image = image

    def __eq__(self, other):
        return contains_image(self.image, other.image[2:-2, 2:-2])


def read_panel_images(browser):
    """Screenshots of the truth's panel and the last one, since a script may not read a full frame's canvas."""
    boxes = (map(round, browser.scroll_to(f"#panels figure:{end}-child .pane")) for end in ("first", "last"))
    return [Screenshot(browser.take_screenshot()[y + 2 : y + h - 2, x + 2 : x + w - 2]) for x, y, w, h in boxes]


def get_offered_box(browser):
    return [int(number) for number in browser.find_element("#option").rpartition(":")[2].split(",")]


def read_view_image(browser):
    controls = browser.find_elements(
        "#scene, #gain, #region, #zoom, #left, #right, #team, #slider, #option", "node.value"
    )
    return controls, browser.find_elements("figcaption"), read_panel_images(browser)


def contains_image(screen, image):
    """Whether `image` lies somewhere in `screen`, pixel for pixel."""
    height, width, _ = image.shape
    corners = np.argwhere((screen == image[0, 0]).all(2))
    return any(np.array_equal(screen[y : y + height, x : x + width], image) for y, x in corners)
