"""Chromium and Firefox behind one small interface, with real mouse, touch and keyboard input.

Playwright cannot drive a stock Firefox ESR, so that one is driven through WebDriver BiDi.
"""

import base64
import io
import json
import shutil
import subprocess
import time
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image

TIMEOUT_SECONDS = 120  # generous, for a busy machine
DRAG_STEPS = 4


class Browser:
    """Subclasses implement open_url, evaluate, resize, send_keys, send_drag_path, read_screenshot and `errors`."""

    def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not self.evaluate(f"Boolean({condition})"):
            assert time.monotonic() < deadline, (condition, self.errors)
            time.sleep(0.05)

    def wait_for_render(self):
        self.wait_until("document.querySelector('#pictures[aria-busy=false]')")
        self.wait_for_animation_frames(2)

    def wait_for_animation_frames(self, frame_count):
        for _ in range(frame_count):
            self.evaluate("new Promise(requestAnimationFrame)")

    def open(self, url, width=1366, height=768, ratio=1):
        self.open_url("about:blank")
        self.resize(width, height, ratio)
        self.open_url(url)
        self.wait_for_render()

    def find_elements(self, selector, value="node.textContent"):
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map((node) => {value})")

    def find_element(self, selector, value="node.value"):
        return self.evaluate(f"((node) => {value})(document.querySelector({json.dumps(selector)}))")

    def scroll_to(self, selector):
        """Scroll to `selector`, and return its left, top, width and height in the viewport."""
        self.find_element(selector, "node.scrollIntoView({block: 'center', inline: 'center'}) ?? 0")
        self.wait_for_render()
        return self.find_element(
            selector, "['x', 'y', 'width', 'height'].map((side) => node.getBoundingClientRect()[side])"
        )

    def drag(self, selector, delta_x, delta_y, touch=False):
        left, top, width, height = self.scroll_to(selector)
        fractions = np.linspace(0, 1, DRAG_STEPS + 1 if delta_x or delta_y else 1)
        self.send_drag_path(
            [(round(left + width / 2 + s * delta_x), round(top + height / 2 + s * delta_y)) for s in fractions], touch
        )
        self.wait_for_render()

    def click(self, selector):
        self.drag(selector, 0, 0)

    def set_value(self, selector, value):
        events = "['input', 'change'].map((kind) => node.dispatchEvent(new Event(kind)))"
        self.find_element(selector, f"(node.value = {json.dumps(str(value))}, {events})")
        self.wait_for_render()

    def take_screenshot(self):
        return np.asarray(Image.open(io.BytesIO(self.read_screenshot())).convert("RGB"))


class Chromium(Browser):
    def __init__(self, browser):
        self.browser, self.page, self.ratio, self.errors, self.requests = browser, None, None, [], []
        self.resize(800, 600, 1)

    def resize(self, width, height, ratio=1):
        if ratio != self.ratio:
            if self.page:
                self.page.close()
            self.page, self.ratio = self.browser.new_page(device_scale_factor=ratio, has_touch=True), ratio
            self.page.set_default_timeout(1000 * TIMEOUT_SECONDS)
            self.page.on("console", lambda message: message.type == "error" and self.errors.append(message.text))
            self.page.on("request", lambda request: self.requests.append(request.url))
            for event in ("pageerror", "dialog"):
                self.page.on(event, lambda error: self.errors.append(error))
        self.page.set_viewport_size({"width": width, "height": height})

    def open_url(self, url):
        self.page.goto(url)

    def go_back(self):
        self.page.go_back(wait_until="commit")

    def evaluate(self, expression):
        return self.page.evaluate(expression)

    def send_keys(self, key):
        self.page.keyboard.press(key)

    def send_drag_path(self, points, touch):
        if touch:
            session = self.page.context.new_cdp_session(self.page)
            for index, (x, y) in enumerate(points):
                event = {"type": "touchMove" if index else "touchStart", "touchPoints": [{"x": x, "y": y}]}
                session.send("Input.dispatchTouchEvent", event)
            self.wait_for_render()  # a pause before the release prevents a fling
            session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
            return
        self.page.mouse.move(*points[0])
        self.page.mouse.down()
        for point in points[1:]:
            self.page.mouse.move(*point)
        self.page.mouse.up()

    def read_screenshot(self):
        return self.page.screenshot()


WEBDRIVER_KEYS = {"Tab": "\ue004", "Enter": "\ue007", "ArrowRight": "\ue014", "ArrowDown": "\ue015"}


class Firefox(Browser):
    def __init__(self, socket):
        self.socket, self.message_id, self.errors = socket, 0, []
        self.send("session.new", capabilities={})
        self.send("session.subscribe", events=["log.entryAdded", "browsingContext.userPromptOpened"])
        self.context = self.send("browsingContext.create", type="tab")["context"]

    def send(self, method, **parameters):
        self.message_id += 1
        self.socket.send(json.dumps({"id": self.message_id, "method": method, "params": parameters}))
        while (reply := json.loads(self.socket.recv(TIMEOUT_SECONDS))).get("id") != self.message_id:
            if reply["params"].get("level", "error") == "error":
                self.errors.append(reply["params"])
        assert reply["type"] == "success", reply
        return reply["result"]

    def resize(self, width, height, ratio=1):
        viewport = {"width": width, "height": height}
        self.send("browsingContext.setViewport", context=self.context, viewport=viewport, devicePixelRatio=ratio)

    def open_url(self, url):
        self.send("browsingContext.navigate", context=self.context, url=url, wait="complete")

    def go_back(self):
        self.send("browsingContext.traverseHistory", context=self.context, delta=-1)

    def evaluate(self, expression):
        script = f"Promise.resolve({expression}).then((value) => JSON.stringify(value ?? null))"
        reply = self.send("script.evaluate", expression=script, target={"context": self.context}, awaitPromise=True)
        assert reply["type"] == "success", reply
        return json.loads(reply["result"]["value"])

    def perform_actions(self, **source):
        self.send("input.performActions", context=self.context, actions=[source])

    def send_keys(self, key):
        actions = [{"type": kind, "value": WEBDRIVER_KEYS.get(key, key)} for kind in ("keyDown", "keyUp")]
        self.perform_actions(type="key", id="keys", actions=actions)

    def send_drag_path(self, points, touch):
        first, *rest = ({"type": "pointerMove", "x": x, "y": y} for x, y in points)
        actions = [first, {"type": "pointerDown", "button": 0}, *rest, {"type": "pointerUp", "button": 0}]
        kind = "touch" if touch else "mouse"
        self.perform_actions(type="pointer", id=kind, parameters={"pointerType": kind}, actions=actions)

    def read_screenshot(self):
        return base64.b64decode(self.send("browsingContext.captureScreenshot", context=self.context)["data"])


def find_program(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"needs {names[0]} on the PATH")


@contextmanager
def start_chromium():
    from playwright.sync_api import sync_playwright

    program = find_program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as browser:
        yield Chromium(browser)


@contextmanager
def start_firefox(profile):
    program = find_program("firefox-esr", "firefox")
    client = pytest.importorskip("websockets.sync.client")
    command = [program, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port", "0"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            announcement, deadline = profile / "WebDriverBiDiServer.json", time.monotonic() + TIMEOUT_SECONDS
            while not (announcement.exists() and announcement.stat().st_size):
                assert process.poll() is None and time.monotonic() < deadline, "Firefox did not start"
                time.sleep(0.1)
            address = "ws://{ws_host}:{ws_port}/session".format(**json.loads(announcement.read_text()))
            with client.connect(address, proxy=None, max_size=None, open_timeout=TIMEOUT_SECONDS) as socket:
                yield Firefox(socket)
        finally:
            process.terminate()
