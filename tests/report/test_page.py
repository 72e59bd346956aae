"""report.html in Chromium and Firefox."""

import json
import shlex
import shutil
from urllib.parse import parse_qsl

import numpy as np
import pytest
from PIL import Image

import rgbwfuse
from tests.support import copy_directory

from .pages import (
    BROKEN,
    FIRST,
    PANE,
    SCRIPT,
    SECOND,
    TEAMS,
    contains_image,
    format_url,
    get_offered_box,
    get_teams,
    read_panel_images,
    read_view_image,
    render_frame,
)


def test_the_first_click_puts_the_best_first(browser, full_report):
    browser.open(full_report.as_uri())
    headings = [text.replace("\xa0", " ") for text in browser.find_elements("#board th")]
    assert get_teams(browser) == [*TEAMS, BROKEN]
    for start, arrow in [("M4", "↑"), ("PSNR (dB)", "↑"), ("SSIM", "↑"), ("LPIPS", "↓"), ("Self-reported", "↓")]:
        for column in (index for index, text in enumerate(headings, 1) if text.startswith(start)):
            browser.click(f"#board th:nth-child({column})")
            values = list(map(float, browser.find_elements(f"#board tr.selectable td:nth-child({column})")))
            assert headings[column - 1].endswith(arrow) and len(set(values)) == 3
            assert values == sorted(values, reverse=arrow == "↑") and get_teams(browser)[-1] == BROKEN
    assert get_teams(browser) == [SCRIPT, TEAMS[2], *TEAMS[:2], BROKEN]
    assert browser.find_elements("#board tr.selectable td.team")[2] == f"{TEAMS[0]}not separated from {TEAMS[1]}"
    browser.click(f"#board th:nth-child({column})")
    assert get_teams(browser) == [*TEAMS, BROKEN]


def test_intervals_are_drawn_to_one_scale(browser, full_report):
    browser.open(full_report.as_uri())
    rows = json.loads(full_report.with_name("leaderboard.json").read_text())[:-1]
    bounds = np.array([[value for name, value in row.items() if name.endswith((" low", " high"))] for row in rows])
    edges = np.array(
        browser.find_elements(".bar i", "['left', 'right'].map((edge) => node.getBoundingClientRect()[edge])")
    )
    assert np.ptp(edges) > 100
    assert (edges - edges.min()) / np.ptp(edges) == pytest.approx((bounds - bounds.min()) / np.ptp(bounds), abs=0.01)


def test_the_wipe_and_the_marks_follow_a_row(browser, full_report):
    browser.open(full_report.as_uri())
    browser.click("#board tbody tr:nth-child(3) td:nth-child(3)")
    assert browser.find_element("#right") == f"team:{TEAMS[2]}" and browser.find_element("#team") == TEAMS[2]
    browser.click("#frames tbody tr:last-child td:last-child")
    assert browser.find_elements("#scene, #gain, #right", "node.value") == ["rgbw_003_halfres", "42", f"team:{SCRIPT}"]
    assert browser.find_elements("[aria-current=true]", "node.querySelector('bdi').textContent") == [SCRIPT] * 3


def test_back_restores_the_boxes_and_the_images_together(browser, full_report, single_report):
    browser.open(full_report.as_uri())
    initial_view = read_view_image(browser)
    browser.click("#frames tbody tr:nth-child(3) td:last-child")
    selected_view = read_view_image(browser)
    assert selected_view[0][:2] == [SECOND, "24"] and selected_view[2] != initial_view[2]
    browser.open_url(single_report.as_uri())
    browser.go_back()
    browser.wait_until("document.title === 'Leaderboard'")
    assert read_view_image(browser) == selected_view
    browser.go_back()
    browser.wait_until(f"document.getElementById('scene').value === '{FIRST}'")
    assert read_view_image(browser) == initial_view


def test_a_shared_url_shows_the_same_view(browser, full_report):
    browser.open(full_report.as_uri())
    for selector, value in {"#scene": SECOND, "#gain": 24, "#zoom": 9, "#left": f"team:{TEAMS[2]}"}.items():
        browser.set_value(selector, value)
    browser.drag(PANE, 45, -18)
    browser.set_value("#slider", 20)
    browser.wait_until("location.hash.includes('wipe=20')")
    url, before = browser.evaluate("location.href"), read_view_image(browser)
    assert dict(parse_qsl(url.partition("#")[2])).items() >= {"scene": SECOND, "zoom": "9", "x": "59"}.items()
    browser.open(url)
    assert read_view_image(browser) == before
    browser.open(format_url(full_report, scene="gone", gain=7, zoom="NaN", x="1e99", left="constructor", region=-1))
    assert browser.find_elements("#scene, #gain, #left", "node.value") == [FIRST, "42", "truth"]


def test_the_keyboard_reaches_rows_and_pans_and_keeps_its_focus(browser, full_report):
    def move_focus_to(selector):
        for _ in range(60):
            browser.send_keys("Tab")
            if browser.evaluate(f"document.activeElement.matches({json.dumps(selector)})"):
                return
        pytest.fail(f"Tab does not reach {selector}")

    def send_keys(key):
        browser.evaluate("(window.focused = document.activeElement, 0)")
        browser.send_keys(key)
        browser.wait_for_render()
        assert browser.evaluate("focused === document.activeElement")

    browser.open(format_url(full_report, zoom=8, x=64, y=40))
    move_focus_to("#board th.key button")
    send_keys("Enter")
    assert browser.find_element("#board th.key", "node.ariaSort") == "descending"
    move_focus_to("#board tbody tr:nth-child(2) button")
    send_keys("Enter")
    assert browser.find_element("#right") == f"team:{TEAMS[1]}"
    move_focus_to("#wipe")
    x, y, *_ = get_offered_box(browser)
    send_keys("ArrowRight")
    send_keys("ArrowDown")
    assert get_offered_box(browser)[:2] == [x + 4, y + 4]
    send_keys("+")
    assert browser.find_element("#zoom") == "9"
    move_focus_to("#marks button:last-child")
    send_keys("Enter")
    assert browser.find_element("#region") == "0,0,128,80"
    move_focus_to("#frames tbody tr:nth-child(3) button")
    browser.send_keys("Enter")
    assert browser.find_element("#scene") == SECOND and browser.evaluate("document.activeElement.id") == "wipe"


def test_a_phone_shows_scores_and_whole_names_and_drags_by_touch(browser, full_report):
    browser.open(format_url(full_report, zoom=10, x=64, y=40), 390, 800)
    assert browser.evaluate("document.documentElement.scrollWidth") <= 390
    is_visible = "node.getBoundingClientRect().right <= 390 && node.scrollWidth <= node.clientWidth"
    assert all(browser.find_elements("td.key, td.team, .reason span, figcaption", is_visible))
    assert browser.find_element(".reason", "node.textContent").startswith(
        f"broken: {BROKEN}.zip: is not a readable zip"
    )
    assert browser.find_elements("#panels strong bdi")[2:] == TEAMS
    x, y, width, _ = get_offered_box(browser)
    browser.drag(PANE, -80, 30, touch=True)
    assert get_offered_box(browser)[:2] == [x + 8, y - 3]
    browser.resize(800, 390)
    browser.wait_for_render()
    assert get_offered_box(browser)[2] > width
    assert browser.find_element("#wipe canvas", "Math.abs(node.width - node.parentNode.clientWidth)") <= 1


def test_the_pan_outlasts_other_changes_and_the_line_moves_alone(browser, full_report):
    browser.open(format_url(full_report, zoom=10, x=64, y=40))
    before = read_panel_images(browser)
    browser.drag(PANE, 50, 30)
    panned, histogram = get_offered_box(browser), browser.find_elements("#histograms canvas", "node.toDataURL()")
    assert all(old != new for old, new in zip(before, read_panel_images(browser), strict=True)) and len(histogram) == 4
    browser.set_value("#team", SCRIPT)
    assert browser.find_elements("#histograms canvas", "node.toDataURL()") != histogram
    browser.set_value("#gain", 24)
    browser.drag("#line", -browser.scroll_to("#wipe")[2] / 4, 0)
    assert get_offered_box(browser) == panned and browser.find_element("#slider") == "25"


@pytest.mark.parametrize("ratio", [1, 1.25])
def test_pixels_are_true_and_the_wipe_has_two_sides(browser, full_report, dataset, entries, ratio):
    truth, worst = render_frame(dataset), render_frame(dataset, file=entries / SCRIPT / f"{FIRST}_42db.bin")
    browser.open(format_url(full_report, zoom=1, right=f"team:{SCRIPT}"), ratio=ratio)
    browser.scroll_to("#panels figure:last-child")
    assert contains_image(browser.take_screenshot(), worst)
    browser.set_value("#zoom", 3)
    browser.find_element("#panels", "node.hidden = true")
    browser.scroll_to("#wipe")
    screen = browser.take_screenshot()
    assert contains_image(screen, truth[:, :50].repeat(3, 0).repeat(3, 1))
    assert contains_image(screen, worst[:, 78:].repeat(3, 0).repeat(3, 1))


def test_the_error_map_heats_by_the_largest_channel(browser, full_report, dataset, entries):
    truth, worst = render_frame(dataset), render_frame(dataset, file=entries / SCRIPT / f"{FIRST}_24db.bin")
    heat = (16 * np.abs(worst.astype(int) - truth).max(2)[..., None] - [0, 255, 510]).clip(0, 255)
    browser.open(format_url(full_report, zoom=1, gain=24))
    before = read_panel_images(browser)
    browser.click("#errors")
    assert [old != new for old, new in zip(before, read_panel_images(browser), strict=True)] == [False, True]
    assert contains_image(browser.take_screenshot(), heat)


def test_the_offered_region_reproduces_the_wipe(browser, full_report, entries, dataset, tmp_path):
    browser.open(format_url(full_report, scene=SECOND, gain=24, zoom=24, x=100, y=30))
    option, region = shlex.split(browser.find_element("#option"))
    x, y, width, height = get_offered_box(browser)
    assert [width, height] == [np.ceil(length) // 24 for length in browser.scroll_to("#wipe")[2:]]
    assert option == "--region" and abs(x + width / 2 - 100) <= 0.5 and abs(y + height / 2 - 30) <= 0.5
    crop = render_frame(dataset, SECOND, entries / SCRIPT / f"{SECOND}_24db.bin")[y : y + height, x : x + width]
    browser.set_value("#right", f"team:{SCRIPT}")
    browser.set_value("#slider", 0)
    browser.scroll_to("#wipe")
    assert contains_image(browser.take_screenshot(), crop[1:-1, 1:-1].repeat(24, 0).repeat(24, 1))
    rgbwfuse.score(entries / SCRIPT, dataset, tmp_path, scorer=rgbwfuse.Scorer("none"), regions=[region])
    zoom = -(-256 // max(width, height))
    assert contains_image(
        np.asarray(Image.open(tmp_path / "crops.png").convert("RGB")), crop.repeat(zoom, 0).repeat(zoom, 1)
    )


def test_one_entry_is_worded_for_one_and_shows_its_crop(browser, single_report, dataset):
    browser.open(format_url(single_report, zoom=2))
    text = browser.evaluate("document.body.innerText")
    assert browser.evaluate("document.title") == "Scores of classical"
    assert "Leaderboard" not in text and "team" not in text.lower() and "M4" not in text
    assert [text.replace("\xa0", " ") for text in browser.find_elements("#frames th")][:3] == [
        "Scene",
        "Gain",
        "PSNR (dB) ↑",
    ]
    browser.scroll_to("#panels")
    assert contains_image(browser.take_screenshot(), render_frame(dataset)[9:39, 11:51].repeat(2, 0).repeat(2, 1))
    assert browser.find_element("#option") == f"--region {FIRST}:11,9,40,30"


def test_a_page_without_its_frame_directory_says_so_and_shows_crops(chromium, full_report, dataset, tmp_path):
    shutil.copy(full_report, tmp_path)
    chromium.open(format_url(tmp_path / "report.html", zoom=1))
    chromium.scroll_to("#panels figure")
    assert "report-frames" in chromium.find_element("#status", "node.textContent")
    assert contains_image(chromium.take_screenshot(), render_frame(dataset)[9:39, 11:51])
    chromium.errors.clear()  # the failed requests


def test_frames_without_a_gain(browser, dataset, submission, tmp_path):
    truth = copy_directory(dataset, tmp_path / "truth")
    shutil.rmtree(truth / "input")
    for root, source in ((truth / "input", dataset / "input"), (tmp_path / "entry", submission)):
        root.mkdir()
        for file in source.rglob("*42db*.bin"):
            shutil.copy(file, root / file.name.replace("_42db", ""))
    for record in truth.glob("*.toml"):
        record.unlink()
    entries, scorer = [tmp_path / "entry", truth / "input"], rgbwfuse.Scorer("none")
    ranking = rgbwfuse.rank(entries, truth, tmp_path / "out", scorer=scorer, regions=["002:0,0,9,9"], full_frames=True)
    assert [row["gain"] for row in ranking.results["entry"].frames] == [None] * 3
    browser.open((tmp_path / "out/report.html").as_uri())
    browser.click("#frames tbody tr:last-child td:last-child")
    text = browser.evaluate("document.body.innerText")
    assert "null" not in text and "gain" not in text.lower().replace("against", "") and "Noisy input" in text
    assert browser.find_element("#option").startswith("--region rgbw_003_halfres:")


def test_scenes_with_different_gains(chromium, dataset, submission, tmp_path):
    truth = copy_directory(dataset, tmp_path / "truth")
    for file in (truth / "input").rglob("*002*42db*"):
        file.unlink()
    rgbwfuse.score(submission, truth, tmp_path / "out", scorer=rgbwfuse.Scorer("none"), regions=["001:0,0,9,9"])
    chromium.open((tmp_path / "out/report.html").as_uri())
    assert chromium.find_element("#gain") == "42"
    chromium.set_value("#scene", SECOND)
    assert chromium.find_elements("#gain option") == ["24 dB"]
    assert chromium.find_element("#option").startswith(f"--region {SECOND}:")


def test_only_the_frame_in_view_is_list_requests(chromium, full_report, single_report):
    def list_requests(page):
        chromium.requests.clear()
        chromium.open(page.as_uri())
        return {url for url in chromium.requests if not url.startswith(("data:", "about:"))} - {page.as_uri()}

    assert not list_requests(single_report) and "img-src data:;" in single_report.read_text("utf-8")
    images = list_requests(full_report)
    assert len(images) == 5 and all(url.startswith(full_report.with_name("report-frames").as_uri()) for url in images)
