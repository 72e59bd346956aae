"""Scrolling, keyboard focus, loading and printing of report.html, in Chromium."""

import shutil
import subprocess

import pytest

from .pages import PANE, contains_image, format_url, get_offered_box, render_frame

# Whether nothing covers the upper corners of `node`. The overview's crop buttons may overlap each other.
IS_UNCOVERED = """((box) => [box.left + 3, box.right - 3]
  .map((x) => document.elementFromPoint(x, box.top + 3))
  .every((top) => node.contains(top) || top?.matches('#marks button') === true))(node.getBoundingClientRect())"""


def test_sorting_scrolls_the_table_to_its_first_row(chromium, full_report):
    chromium.open(full_report.as_uri())
    chromium.scroll_to("#frames tbody tr:last-child")
    assert chromium.find_element("#frames", "node.parentNode.scrollTop") > 100
    chromium.find_element("#frames th.key", "node.click()")
    assert chromium.find_element("#frames", "node.parentNode.scrollTop") == 0


@pytest.mark.parametrize("selector", ["#wipe", PANE, "#map"])
def test_a_vertical_swipe_over_an_image_scrolls_the_page(chromium, full_report, selector):
    chromium.open(format_url(full_report, zoom=12, x=30, y=30, wipe=5), 390, 800)
    chromium.scroll_to(selector)
    scroll_y = chromium.evaluate("scrollY")
    box = get_offered_box(chromium)
    chromium.drag(selector, 8, -120, touch=True)
    assert chromium.evaluate("scrollY") > scroll_y + 50
    assert get_offered_box(chromium) == box


def test_rank_and_team_stay_visible_while_the_leaderboard_scrolls(chromium, full_report):
    chromium.open(full_report.as_uri(), 390, 800)
    chromium.find_element("#board", "node.parentNode.scrollLeft = 10000")
    assert chromium.find_element("#board", "node.parentNode.scrollLeft") > 300
    assert chromium.find_elements("#board tbody tr:nth-child(2) > :nth-child(-n+2)", IS_UNCOVERED) == [True, True]
    assert chromium.find_element("#board tbody tr:nth-child(2) > :last-child", IS_UNCOVERED)


@pytest.mark.parametrize(
    ("size", "start", "step_count"),
    [
        ((1366, 600), "#frames tbody tr:last-child button", 23),
        ((1366, 600), "#panels figure:last-child .pane", 13),
        ((390, 800), "#board th:last-child button", 10),
    ],
    ids=["table header", "toolbar", "team column"],
)
def test_keyboard_focus_is_never_under_a_sticky_bar(chromium, full_report, size, start, step_count):
    chromium.open(full_report.as_uri(), *size)
    chromium.find_element(start, "(node.focus(), node.scrollIntoView())")
    for _ in range(step_count):
        chromium.send_keys("Shift+Tab")
        assert chromium.find_element(":focus", IS_UNCOVERED), chromium.find_element(":focus", "node.outerHTML")


def test_crops_and_a_label_are_shown_while_full_frames_load(chromium, full_report, dataset):
    def get_label():
        return chromium.find_element("#wipe", "getComputedStyle(node, '::after').content")

    pending_routes = []
    chromium.open_url("about:blank")
    chromium.resize(1366, 768)
    with chromium.page.route("**/report-frames/*", lambda route: pending_routes.append(route)):
        chromium.page.goto(format_url(full_report, zoom=2, wipe=100), wait_until="domcontentloaded")
        chromium.wait_until("document.querySelector('#wipe canvas')")
        chromium.find_element("#wipe", "node.scrollIntoView({block: 'center'})")
        chromium.wait_for_animation_frames(10)
        screenshot = chromium.take_screenshot()
        label = get_label()
        for route in pending_routes:
            route.continue_()
        chromium.wait_for_render()
    assert contains_image(screenshot, render_frame(dataset)[9:39, 11:51].repeat(2, 0).repeat(2, 1))
    assert "Loading" in label
    assert get_label() == "none"


def test_printing_cuts_nothing_off(chromium, full_report, tmp_path):
    if not shutil.which("pdftotext"):
        pytest.skip("needs Poppler's pdftotext on the PATH")
    chromium.open(full_report.as_uri())
    last_cells = chromium.find_elements("tr.selectable > :last-child")
    chromium.page.pdf(path=tmp_path / "report.pdf", format="A4", margin={"left": "1cm", "right": "1cm"})
    text = subprocess.check_output(["pdftotext", tmp_path / "report.pdf", "-"], text=True)
    assert set(last_cells) <= set(text.split())

    chromium.page.emulate_media(media="print")
    chromium.resize(718, 1000)
    overflows = chromium.find_elements(".card, .pane", "node.scrollWidth - node.clientWidth")
    chromium.page.emulate_media(media="null")
    assert max(overflows) <= 1
