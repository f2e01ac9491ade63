"""Headless Chromium, driven by its DevTools protocol over a pair of pipes."""

import base64
import json
import os
import select
import shutil
import subprocess
from contextlib import contextmanager

from serving import PATIENCE, wait_until

PROGRAM = shutil.which("chromium-headless-shell") or shutil.which("chromium")
# This name leads to loopback, but the browser takes it for another machine. No other one resolves.
FAR_HOST = "box.test"
FLAGS = ["--headless", "--remote-debugging-pipe", "--no-proxy-server", "--disable-gpu"]
FLAGS += [f"--host-resolver-rules=MAP {FAR_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
FLAGS += ["--no-sandbox", "--disable-dev-shm-usage"]  # for containers; it opens only our own page
KEY_CODES = {"Enter": 13, "Escape": 27, "Tab": 9, "O": 79}
CONTROL, SHIFT = 2, 8


class Browser:
    def __init__(self, process):
        self.process, self.unread, self.calls, self.events = process, b"", 0, []

    def receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.process.stdout], [], [], PATIENCE)[0], "the browser hangs"
            data = os.read(self.process.stdout.fileno(), 1 << 20)
            assert data, "the browser has ended"
            self.unread += data
        message, self.unread = self.unread.split(b"\0", 1)
        return json.loads(message)

    def call(self, method, session=None, **parameters):
        self.calls += 1
        message = {"id": self.calls, "method": method, "params": parameters}
        message |= {"sessionId": session} if session else {}
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        self.process.stdin.flush()
        while (answer := self.receive()).get("id") != self.calls:
            self.events.append(answer)
        assert "error" not in answer, answer
        return answer["result"]

    @contextmanager
    def profile(self):
        """Yields a function that opens tabs, which share storage of their own."""
        context = self.call("Target.createBrowserContext")
        try:
            yield lambda url: Tab(self, context, url)
        finally:
            self.call("Target.disposeBrowserContext", **context)


class Tab:
    def __init__(self, browser, context, url):
        self.browser, self.context = browser, context
        target = browser.call("Target.createTarget", url="about:blank", **context)
        self.session = browser.call("Target.attachToTarget", flatten=True, **target)["sessionId"]
        for domain in ["Runtime", "Log", "Network"]:
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)
        self.resize(1100, 760)
        self.load("Page.navigate", url=url)

    def call(self, method, **parameters):
        return self.browser.call(method, self.session, **parameters)

    def load(self, method="Page.reload", **parameters):
        self.js("window.isOld = true")
        self.call(method, **parameters)
        probe = {"expression": "!window.isOld && document.readyState == 'complete'"}

        def is_loaded():
            try:
                return self.call("Runtime.evaluate", **probe)["result"].get("value")
            except AssertionError:  # asked between the two documents
                assert self.browser.process.poll() is None

        wait_until(is_loaded, "the page")

    def js(self, code):
        """In the code, $ and $$ find elements, as in the browser's console."""
        options = {"awaitPromise": True, "returnByValue": True, "includeCommandLineAPI": True}
        answer = self.call("Runtime.evaluate", expression=code, **options)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def wait(self, condition):
        wait_until(lambda: self.js(f"Boolean({condition})"), condition)

    def texts(self, selector):
        """Of the elements that are on show."""
        shown = f"$$({json.dumps(selector)}).filter(each => each.checkVisibility())"
        return self.js(f"{shown}.map(each => each.textContent)")

    def click(self, selector, text=""):
        """With the mouse, so an element that is hidden or covered is missed."""
        x, y = self.js(f"""{{
            const found = $$({json.dumps(selector)}).findLast(
                each => each.checkVisibility() && each.textContent.includes({json.dumps(text)}));
            found.scrollIntoView({{block: "nearest"}});
            const box = found.getBoundingClientRect();
            [box.x + box.width / 2, box.y + box.height / 2] }}""")
        for kind in ["mousePressed", "mouseReleased"]:
            self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def type(self, text):
        self.call("Input.insertText", text=text)

    def press(self, key, modifiers=0):
        event = {"key": key, "code": f"Key{key}" if len(key) == 1 else key, "modifiers": modifiers}
        event["windowsVirtualKeyCode"] = KEY_CODES[key]
        self.call("Input.dispatchKeyEvent", type="keyDown", text="\r" * (key == "Enter"), **event)
        self.call("Input.dispatchKeyEvent", type="keyUp", **event)

    def clipboard(self):
        permissions = ["clipboardReadWrite", "clipboardSanitizedWrite"]
        self.browser.call("Browser.grantPermissions", permissions=permissions, **self.context)
        return self.js("navigator.clipboard.readText()")

    def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)

    def prefer(self, scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.call("Emulation.setEmulatedMedia", features=features)

    def screenshot(self, path):
        self.js("new Promise(done => requestAnimationFrame(() => setTimeout(done, 100)))")
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))

    def events(self, method):
        mine = [each for each in self.browser.events if each.get("sessionId") == self.session]
        return [each["params"] for each in mine if each["method"] == method]

    def requests(self):
        return [each["request"] for each in self.events("Network.requestWillBeSent")]

    def faults(self):
        """Uncaught exceptions, and whatever the page's policy had to block."""
        entries = [each["entry"] for each in self.events("Log.entryAdded")]
        blocked = [each for each in entries if each["source"] in ("security", "javascript")]
        return self.events("Runtime.exceptionThrown") + blocked


@contextmanager
def chromium(folder):
    # It reads descriptor 3 and writes descriptor 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh", PROGRAM, *FLAGS]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    # Closing the pipes ends it.
    with subprocess.Popen([*command, f"--user-data-dir={folder}"], **pipes) as process:
        yield Browser(process)
