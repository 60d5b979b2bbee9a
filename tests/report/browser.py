"""Drives Chromium as a user would, through the DevTools protocol on a pair of pipes. It can resolve no host."""

import json
import os
import select
import shutil
import subprocess

PROGRAM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--disable-extensions", "--disable-smooth-scrolling"),
    *("--host-resolver-rules=MAP * ~NOTFOUND", "--remote-debugging-pipe"),
]
KEY_CODES = {"Backspace": 8, "Tab": 9, "Enter": 13, "Escape": 27}  # the keys that the browser itself acts on
PATIENCE = 120  # seconds


class Browser:
    """One tab. An error in a page's script fails the call during which it is reported."""

    def __init__(self, profile):
        (its_input, self._commands), (self._replies, its_output) = os.pipe(), os.pipe()
        flags = [*FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
        # Chromium wants the pipes as descriptors 3 and 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null', "sh", PROGRAM, *flags, "about:blank"]
        self._process = subprocess.Popen(command, stdin=its_input, stdout=its_output, stderr=subprocess.DEVNULL)
        os.close(its_input)
        os.close(its_output)
        self._unread, self._count, self._session, self._events = b"", 0, {}, []
        self.send("Target.setDiscoverTargets", discover=True, filter=[{"type": "page"}])
        tab = self._event("Target.targetCreated")["targetInfo"]["targetId"]
        self._session = {"sessionId": self.send("Target.attachToTarget", targetId=tab, flatten=True)["sessionId"]}
        for domain in ("Page", "Runtime", "Log"):
            self.send(f"{domain}.enable")
        self.send("Emulation.setFocusEmulationEnabled", enabled=True)

    def close(self):
        os.close(self._commands)  # at which it quits
        try:
            self._process.wait(PATIENCE)
        finally:
            self._process.kill()
            os.close(self._replies)

    def send(self, method, **params):
        self._count += 1
        message = {"id": self._count, "method": method, "params": params, **self._session}
        os.write(self._commands, json.dumps(message).encode() + b"\0")
        while (reply := self._receive()).get("id") != self._count:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._replies], [], [], PATIENCE)[0], "Chromium does not answer"
            received = os.read(self._replies, 2**20)
            assert received, "Chromium has ended"
            self._unread += received
        text, _, self._unread = self._unread.partition(b"\0")
        message = json.loads(text)
        is_logged_error = message.get("method") == "Log.entryAdded" and message["params"]["entry"]["level"] == "error"
        assert message.get("method") != "Runtime.exceptionThrown" and not is_logged_error, message
        self._events.append(message)
        return message

    def _event(self, method):
        while not (found := [event for event in self._events if event.get("method") == method]):
            self._receive()
        return found[0]["params"]

    def open(self, file, fragment="", width=1400, height=800, scheme="light"):
        """Loads a page afresh."""
        self.resize(width, height)
        self.send("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self._load("Page.navigate", url=f"{file.as_uri()}?{self._count}#{fragment}")

    def reload(self):
        self._load("Page.reload")

    def _load(self, method, **params):
        self._events.clear()
        self.send(method, **params)
        self._event("Page.loadEventFired")
        self.settle()

    def resize(self, width, height):
        self.send("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)

    def value(self, expression):
        reply = self.send("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def settle(self):
        """Waits for the frame in which scrolling and resizing take effect."""
        self.value("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")

    def until(self, condition):
        self.value(f"new Promise(function poll(done) {{ {condition} ? done() : setTimeout(poll, 20, done) }})")

    def change_address(self, statement):
        """Runs a statement like `history.back()`, and waits for the page to hear of it."""
        self.value(f"new Promise((done) => {{ addEventListener('hashchange', () => done()); {statement} }})")
        self.settle()

    def each(self, selector, expression):
        """The value of an expression of `x` for each element."""
        return self.value(f"[...document.querySelectorAll({json.dumps(selector)})].map((x) => {expression})")

    def texts(self, selector):
        return [" ".join(text.split()) for text in self.each(selector, "x.innerText ?? x.textContent")]

    def text(self, selector):
        (text,) = self.texts(selector)
        return text

    def box(self, selector):
        return self.each(selector, "x.getBoundingClientRect().toJSON()")[0]

    def hover(self, selector, containing=""):
        """Moves the mouse to the middle of the first such element, and returns the place."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        found += f".find((x) => x.textContent.includes({json.dumps(containing)}))"
        self.value(f"{found}.scrollIntoView({{block: 'nearest'}})")
        self.settle()
        box = self.value(f"{found}.getClientRects()[0].toJSON()")
        place = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        self.send("Input.dispatchMouseEvent", type="mouseMoved", **place)
        return place

    def click(self, selector, containing=""):
        place = self.hover(selector, containing)
        for kind in ("mousePressed", "mouseReleased"):
            self.send("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **place)
        self.settle()

    def press(self, *keys):
        for key in keys:
            text = {"Enter": "\r"}.get(key, key if len(key) == 1 else "")
            known = {"key": key, "windowsVirtualKeyCode": KEY_CODES.get(key, 0)}
            self.send("Input.dispatchKeyEvent", type="keyDown", text=text, **known)
            self.send("Input.dispatchKeyEvent", type="keyUp", **known)
        self.settle()

    def type(self, text):
        self.send("Input.insertText", text=text)
        self.settle()
