"""Opens the inspector in headless Chromium while an agent with a clock in its system prompt runs.

    ./py inspector.py ANTIPHON [--chromium PROGRAM] [--screenshots FOLDER]

The agent is the official SDK's tool runner, and the model a script. It runs once on a server without keys, and once
through a relay that has one.
"""

import argparse
import json
import shlex
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
from anthropic import Anthropic, beta_tool

from api import prose
from browser import Browser
from server import Server

KEY = "test-key"
MARKUP = "<script>document.title = 'ran'</script><img src=x onerror=\"document.title = 'ran'\">"
TASK = "Which ships still owe harbour fees?"
# The minute at which each request is sent, so that some read the cache and some miss it.
MINUTES = [41, 41, 41, 41, 42, 42, 42, 42, 42, 43, 43, 43]


@beta_tool
def read_page(page: int) -> str:
    """Read a page of the harbour's ledger."""
    return prose(500, page)


def with_system(system: str) -> Callable[[Any], Any]:
    return lambda params: params | {"system": system}


def run_agent(url: str, task: str, status: Callable[[int], str]) -> None:
    def system(minute: int) -> str:
        return f"You are the harbour office's clerk.\n{prose(3000, 0)}\n{status(minute)}\nAnswer briefly."

    runner = Anthropic(base_url=url, api_key=KEY, max_retries=0).beta.messages.tool_runner(
        model="claude-sonnet-5-6",
        max_tokens=1000,
        tools=[read_page],
        system=system(MINUTES[0]),
        cache_control={"type": "ephemeral"},
        messages=[{"role": "user", "content": task}],
        stream=True,
    )
    for stream, next_minute in zip(runner, [*MINUTES[1:], 0], strict=True):
        stream.get_final_message()
        runner.set_messages_params(with_system(system(next_minute)))


def add_replies(model: Server, last_delay_ms: int) -> None:
    calls = [[{"type": "tool_use", "name": "read_page", "input": {"page": page}}] for page in range(1, len(MINUTES))]
    replies = [{"content": call, "delay_ms": 12} for call in calls]
    replies.append({"content": prose(40, 1), "delay_ms": last_delay_ms})
    httpx.post(f"{model.url}/script", content=json.dumps(replies)).raise_for_status()


def find_the_clock(browser: Browser, model: Server, front: Server) -> None:
    browser.wait_for("#empty", front.url)
    add_replies(model, last_delay_ms=40)
    with ThreadPoolExecutor() as pool:
        agent = pool.submit(run_agent, front.url, TASK, lambda minute: f"The time is 09:{minute}.")
        browser.wait_for(".outcome", "running")
        agent.result()
    browser.wait_for(".outcome", "end_turn")
    assert len(browser.texts("#conversations article")) == 1, "the clock split the conversation"
    finding, lesser = browser.texts("#causes article")
    assert "Put a cache_control marker on tools.0" in lesser, lesser
    for part in (
        "System prompt changed",
        "changed in the sentence at line 3, column 1",
        "system tier",
        "$0.0",
        "in 2 requests",
    ):
        assert part in finding, f"{part!r} is not in {finding!r}"

    number = finding.rpartition("Show request ")[2]
    browser.focus("#causes button")
    browser.press("Enter")
    browser.wait_for(f"#request-{number}[open]:has(summary:focus)", "System prompt changed")
    browser.press("Enter")
    browser.focus("#measures :checked")
    browser.press("ArrowRight")
    browser.wait_for(".scale", " ms")
    browser.emulate(360, 800, "light")
    assert browser.run("document.documentElement.scrollWidth") == 360, "the page is wider than a phone"
    browser.emulate(1100, 800, "light")


def take_screenshots(browser: Browser, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    browser.call("Page.reload")
    browser.wait_for("#causes")
    for name, width, height in [("wide", 1040, 1000), ("phone", 390, 1700)]:
        for theme in ("light", "dark"):
            browser.emulate(width, height, theme)
            browser.run("scrollTo(0, 0)")
            browser.screenshot(folder / f"{name}-{theme}.png")


def direct(browser: Browser, model: Server, screenshots: Path | None) -> None:
    browser.call("Page.navigate", url=f"{model.url}/inspector")
    find_the_clock(browser, model, model)
    assert [browser.texts(f"#causes {side}") for side in ("del", "ins")] == [["2"], ["3"]]
    if screenshots:
        take_screenshots(browser, screenshots)

    add_replies(model, last_delay_ms=0)
    run_agent(model.url, MARKUP, lambda minute: MARKUP if minute == MINUTES[-1] else "Calm.")
    browser.wait_for("#conversations h3", MARKUP)
    browser.wait_for("#causes ins", "<script>document.title = 'ran'</script>")
    assert browser.run("document.title") == "antiphon inspector", "the prompt's script ran"
    assert browser.run("document.querySelectorAll('main script, main img').length") == 0


def relayed(browser: Browser, model: Server, relay: Server) -> None:
    browser.call("Page.navigate", url=f"{relay.url}/inspector")
    for key, outcome in [("wrong", "#refusal:not(:empty)"), (KEY, "#empty")]:
        browser.wait_for("#key:focus")
        browser.call("Input.insertText", text=key)
        browser.press("Enter")
        browser.wait_for(outcome)
    find_the_clock(browser, model, relay)
    page = browser.run("document.body.textContent")
    assert TASK not in page and "The time is" not in page, "prompt text was kept without being asked for"
    urls = browser.run("[location.href, ...performance.getEntriesByType('resource').map((it) => it.name)]")
    assert all(url.startswith(f"{relay.url}/inspector") and KEY not in url for url in urls), urls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("antiphon")
    parser.add_argument("--chromium", default="chromium", metavar="PROGRAM")
    parser.add_argument("--screenshots", type=Path, metavar="FOLDER")
    args = parser.parse_args()
    serve = f"{shlex.quote(args.antiphon)} serve --port {{port}} --data-dir {{dir}}"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folders = [Path(tempfile.mkdtemp(dir=scratch)) for _ in range(4)]
        script = Path(scratch) / "script.json"
        script.write_text("[]")
        with Browser(args.chromium, folders[0]) as browser:
            with Server(f"{serve} --script {script} --inspector text", folders[1]) as model:
                direct(browser, model, args.screenshots)
            print("pass direct")
            with (
                Server(f"{serve} --script {script} --inspector off", folders[2]) as model,
                Server(f"{serve} --anthropic {model.url} --api-key {KEY}", folders[3]) as relay,
            ):
                relayed(browser, model, relay)
            print("pass relayed")
            assert not browser.complaints, browser.complaints


if __name__ == "__main__":
    main()
