"""A shared link after the ranking has changed, in Chromium."""

import json

import numpy as np
import pytest
from skimage import data

import rgbwfuse
from rgbwfuse.formats.image import encode_image
from tests.support import strip_scene_tags

from .pages import PANE, Screenshot, format_url, get_offered_box


@pytest.fixture(scope="module")
def rank_teams(tmp_path_factory):
    """Return a function that ranks teams on a frame wide enough for many crops. Each team errs in other columns."""
    root = tmp_path_factory.mktemp("links")
    (root / "photos").mkdir()
    (root / "photos/wide.png").write_bytes(encode_image(np.hstack([data.coffee()[:128]] * 3)))
    rgbwfuse.synth(root / "photos", root / "dataset", gains=[24], seed=1)
    dataset = rgbwfuse.read_dataset(strip_scene_tags(root / "dataset"))
    (scene,) = dataset.scenes
    for team, (start, offset) in {"first": (20, 20), "second": (300, 10), "late": (720, 90)}.items():
        prediction = dataset.truth(scene).copy()
        prediction[:, start : start + 160] = (prediction[:, start : start + 160] + offset).clip(max=1023)
        rgbwfuse.write_bin(root / team / f"{scene.name}_24db.bin", prediction)

    def rank(teams, out, **options):
        rgbwfuse.rank([root / team for team in teams], root / "dataset", out, scorer=rgbwfuse.Scorer("none"), **options)
        return out / "report.html"

    return rank


def read_wipe_image(browser):
    x, y, width, height = map(round, browser.scroll_to("#wipe"))
    return get_offered_box(browser), Screenshot(
        browser.take_screenshot()[y + 2 : y + height - 2, x + 2 : x + width - 2]
    )


def create_link(browser, page):
    """Pan within the second crop, and return the URL and the view."""
    browser.open(page.as_uri())
    browser.set_value("#region", browser.find_element("#region option:last-child"))
    browser.set_value("#zoom", 8)
    browser.drag(PANE, 48, -16)
    browser.set_value("#slider", 20)
    browser.wait_until("location.hash.includes('wipe=20')")
    return browser.evaluate("location.href"), read_wipe_image(browser)


def get_note(browser):
    return "".join(browser.find_elements("[role=status]"))


@pytest.mark.parametrize(
    ("teams", "options"),
    [(["late"], {}), (["first", "second"], {"force": True, "regions": ["001:600,8,32,32"]})],
    ids=["late team", "new region"],
)
def test_a_link_keeps_its_view(chromium, rank_teams, tmp_path, teams, options):
    url, expected = create_link(chromium, rank_teams(["first", "second"], tmp_path))
    rank_teams(teams, tmp_path, **options)
    chromium.open(url)
    assert read_wipe_image(chromium) == expected
    assert get_note(chromium) == ""


def test_a_link_to_a_removed_crop_and_team_gets_a_note(chromium, rank_teams, tmp_path):
    url, _ = create_link(chromium, rank_teams(["first", "late"], tmp_path))
    rank_teams(["second"], tmp_path, force=True)
    chromium.open(url.replace("left=truth", "left=team%3Alate"))
    assert "no longer has the crop around x " in get_note(chromium)
    assert "the images of late" in get_note(chromium)
    chromium.set_value("#region", chromium.find_element("#region option:last-child"))
    assert get_note(chromium) == ""


def test_a_link_with_a_crop_index_follows_its_position(chromium, rank_teams, tmp_path):
    page = rank_teams(["first", "second"], tmp_path, regions=["001:600,8,32,32"])
    chromium.open(format_url(page, region=0, x=380, y=32, zoom=16))
    x, _, width, _ = get_offered_box(chromium)
    assert x + width / 2 == pytest.approx(380, abs=1)


def test_kept_crops_shrink_about_their_centers(rank_teams, tmp_path, monkeypatch):
    def read_boxes():
        (boxes,) = json.loads((tmp_path / ".ranking.json").read_text())["crops"].values()
        return boxes

    rank_teams(["first", "second"], tmp_path)
    expected = [[x + 32, 128] for x, *_ in read_boxes()]
    monkeypatch.setattr("rgbwfuse.report.collector.choose_crop_size", lambda image_count: 128)
    rank_teams(["late"], tmp_path)
    assert [[x, width] for x, _, width, _ in read_boxes()] == expected


@pytest.mark.parametrize("size", [(1366, 768), (390, 800)])
def test_a_link_opens_at_the_images(chromium, full_report, size):
    chromium.open(full_report.as_uri(), *size)
    assert chromium.evaluate("scrollY") == 0
    chromium.open(format_url(full_report, zoom=8, x=64, y=40), *size)
    wipe = chromium.find_element("#wipe", "node.getBoundingClientRect().toJSON()")
    assert 0 < wipe["top"] < wipe["bottom"] < size[1]
