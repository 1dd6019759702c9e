"""Drives headless Chromium over the DevTools pipe, which needs no driver and opens no port."""

import base64
import json
import os
import shutil
import subprocess
import time
from pathlib import Path
from typing import Any

from api import Json

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--hide-scrollbars",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-pipe",
]
KEY_CODES = {"Enter": 13, "Tab": 9, "ArrowRight": 39}


class Browser:
    """One tab. `complaints` collects uncaught errors and violations of the page's security policy."""

    def __init__(self, program: str, folder: Path) -> None:
        path = shutil.which(program)
        if path is None:
            raise SystemExit(f"{program} was not found")
        flags = [*FLAGS, f"--user-data-dir={folder}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
        # Chromium takes its commands on descriptor 3, and answers on 4.
        argv = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", path, *flags]
        env = {"PATH": os.environ["PATH"], "HOME": str(folder)}
        self.process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env, bufsize=0)
        self.complaints: list[str] = []
        self.unread, self.calls = b"", 0
        self.session: Json = {}

    def __enter__(self) -> "Browser":
        tab = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **tab)
        self.call("Runtime.enable")
        self.call("Log.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)
        return self

    def __exit__(self, *_: object) -> None:
        # It quits when its pipe closes.
        self.process.communicate(timeout=30)

    def call(self, method: str, **params: object) -> Json:
        assert self.process.stdin and self.process.stdout
        self.calls += 1
        command = {"id": self.calls, "method": method, "params": params} | self.session
        self.process.stdin.write(json.dumps(command).encode() + b"\0")
        while True:
            while b"\0" not in self.unread:
                chunk = self.process.stdout.read(1 << 20)
                assert chunk, "Chromium has quit"
                self.unread += chunk
            raw, self.unread = self.unread.split(b"\0", 1)
            message = json.loads(raw)
            if message.get("id") == self.calls:
                assert "error" not in message, f"{method}: {message['error']}"
                return dict(message["result"])
            source = message.get("params", {}).get("entry", {}).get("source")
            if message.get("method") == "Runtime.exceptionThrown" or source == "security":
                self.complaints.append(json.dumps(message["params"]))

    def run(self, script: str) -> Any:
        answer = self.call("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in answer, f"{script}: {answer['result']}"
        return answer["result"].get("value")

    def texts(self, selector: str) -> list[str]:
        """The text of each element that matches and can be seen."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return list(self.run(f"{found}.filter((it) => it.checkVisibility()).map((it) => it.innerText)"))

    def wait_for(self, selector: str, text: str = "") -> str:
        deadline = time.monotonic() + 20
        while time.monotonic() < deadline:
            for found in self.texts(selector):
                if text in found:
                    return found
            time.sleep(0.05)
        raise AssertionError(f"no {selector} with {text!r} in: {self.texts('body')} {self.complaints}")

    def focus(self, selector: str) -> None:
        self.run(f"document.querySelector({json.dumps(selector)}).focus()")

    def press(self, key: str) -> None:
        text = "\r" if key == "Enter" else ""
        for kind in ("keyDown", "keyUp"):
            self.call("Input.dispatchKeyEvent", type=kind, key=key, windowsVirtualKeyCode=KEY_CODES[key], text=text)

    def emulate(self, width: int, height: int, theme: str) -> None:
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": theme}])

    def screenshot(self, path: Path) -> None:
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))
