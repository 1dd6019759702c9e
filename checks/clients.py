"""Runs real clients, unchanged, against a server.

    ./clients 'COMMAND' [--only NAME,NAME] [--save FOLDER]

COMMAND names {port}, and {dir} for its state. It serves a chat model to the key `test-key`, as `local` and for
any `claude-*` id. The answers are judged too, so the model should be as able as SmolLM2-1.7B.
Each client gets an empty environment, a scratch HOME and a loopback URL.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx

from api import Api, Json, ok, text_of, user
from mock import Mock
from server import Server

HERE = Path(__file__).resolve().parent
KEY = "test-key"
TIME_LIMIT_S = 300
QUESTION, ANSWER = "What is the capital of France?", "Paris"
CLAUDE_CODE_SETTINGS = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "1024",
    "CLAUDE_CODE_MAX_RETRIES": "0",
}


@dataclass
class Bench:
    url: str
    installed: Path
    scratch: Path
    save: Path | None

    def run(self, *argv: str | Path, **settings: str) -> str:
        """Runs a client in the scratch folder and returns what it printed."""
        env = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.scratch / "home"),
            "NODE_PATH": str(self.installed / "node_modules"),
            "ANTHROPIC_API_KEY": KEY,
            "ANTHROPIC_BASE_URL": self.url,
        }
        done = subprocess.run(
            argv, env=env | settings, cwd=self.scratch, input="", capture_output=True, text=True, timeout=TIME_LIMIT_S
        )
        assert done.returncode == 0, f"exit {done.returncode}: {(done.stdout + done.stderr)[-300:]}"
        return done.stdout

    def python(self, script: str, *arguments: str) -> str:
        return self.run(self.installed / "bin/python", HERE / script, *arguments)

    def claude_code(self, url: str, prompt: str, *flags: str) -> str:
        argv = ["-p", prompt, "--model", "local", "--permission-mode", "dontAsk", "--max-turns", "6", *flags]
        program = self.installed / "node_modules/.bin/claude"
        return self.run(program, *argv, ANTHROPIC_BASE_URL=url, **CLAUDE_CODE_SETTINGS)


Check = Callable[[Bench], object]
CHECKS: dict[str, Check] = {}


def check(run: Check) -> None:
    """Registers a check. What it returns is shown as evidence."""
    CHECKS[run.__name__] = run


def answered(answers: list[str]) -> list[str]:
    assert [ANSWER in answer for answer in answers] == [True, True], answers
    return answers


@check
def curl(bench: Bench) -> object:
    def post(stream: bool) -> str:
        body = {"model": "claude-sonnet-5", "max_tokens": 100, "messages": [user(QUESTION)], "stream": stream}
        headers = [f"-Hx-api-key: {KEY}", "-Hanthropic-version: 2023-06-01", "-Hcontent-type: application/json"]
        return bench.run(
            "curl", "-sS", "--fail-with-body", *headers, "-d", json.dumps(body), f"{bench.url}/v1/messages"
        )

    events = [json.loads(line[5:]) for line in post(True).splitlines() if line.startswith("data:")]
    assert events[-1]["type"] == "message_stop", events[-1]
    return answered([text_of(json.loads(post(False))), "".join(e.get("delta", {}).get("text", "") for e in events)])


@check
def python_sdk(bench: Bench) -> object:
    return answered(json.loads(bench.python("apps/python_sdk.py", QUESTION)))


@check
def typescript_sdk(bench: Bench) -> object:
    return answered(json.loads(bench.run("node", HERE / "apps/typescript_sdk.cjs", QUESTION)))


def paged(output: str) -> object:
    seen = json.loads(output)
    assert len(seen["made"]) == 10 and seen["listed"] == seen["made"], seen
    assert seen["results"] == ["succeeded"] * 5, seen
    return "5 files and 5 batches, in pages of 2"


@check
def python_storage(bench: Bench) -> object:
    return paged(bench.python("apps/python_storage.py"))


@check
def typescript_storage(bench: Bench) -> object:
    return paged(bench.run("node", HERE / "apps/typescript_storage.cjs"))


@check
def tool_runner(bench: Bench) -> object:
    output = bench.python("../examples/weather.py")
    assert output.startswith("get_weather('Paris"), f"no call for Paris: {output}"
    assert "17" in output, f"the answer ignores the result: {output}"
    return output


def extracted(bench: Bench, framework: str) -> object:
    person = json.loads(bench.python("apps/structured.py", framework, "Ada is 36 years old."))
    assert person == {"name": "Ada", "age": 36}, person
    return person


@check
def langchain(bench: Bench) -> object:
    return extracted(bench, "langchain")


@check
def pydantic_ai(bench: Bench) -> object:
    return extracted(bench, "pydantic_ai")


class Tap(ThreadingHTTPServer):
    """Passes requests on and keeps the replies, because Claude Code hides a refusal by asking again for less."""

    def __init__(self, target: str) -> None:
        super().__init__(("127.0.0.1", 0), TapHandler)
        self.url, self.target = f"http://127.0.0.1:{self.server_port}", target
        self.replies: list[httpx.Response] = []
        threading.Thread(target=self.serve_forever, daemon=True).start()


class TapHandler(BaseHTTPRequestHandler):
    server: Tap

    def forward(self) -> None:
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        url, headers = self.server.target + self.path, self.headers.items()
        reply = httpx.request(self.command, url, headers=headers, content=body, timeout=TIME_LIMIT_S)
        self.server.replies.append(reply)
        self.send_response(reply.status_code)
        self.send_header("content-type", reply.headers.get("content-type", ""))
        self.end_headers()
        self.wfile.write(reply.content)

    do_GET = do_HEAD = do_POST = forward

    def log_message(self, *_: object) -> None:
        pass


@check
def claude_code(bench: Bench) -> object:
    """Its smallest request, which fits a window of 8,192 tokens."""
    (bench.scratch / "f0.txt").write_text("The harbour opens at six.\n")
    tap = Tap(bench.url)
    flags = ["--bare", "--tools", "Read,Bash", "--system-prompt", "Be brief."]
    output = bench.claude_code(tap.url, "read f0.txt", *flags)
    refused = [f"{r.status_code} {r.text[-200:]}" for r in tap.replies if r.is_error or "event: error" in r.text]
    assert tap.replies and not refused, refused
    return f"{len(tap.replies)} requests: {output}"


def short_stream() -> str:
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "local", "content": [], "usage": usage}
    events: list[Json] = [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Hello."}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)


@check
def claude_code_full(bench: Bench) -> object:
    """Its usual request outgrows a small window, so it is captured from a mock, and the server only counts it."""
    mock = Mock()
    mock.canned = {"status": 200, "sse": short_stream()}
    bench.claude_code(mock.url, "Say hello.")
    if bench.save:
        (bench.save / "claude-code-request.json").write_bytes(mock.seen_body)
        lines = (f"{name}: {value}\n" for name, value in mock.seen_headers.items())
        (bench.save / "claude-code-request.headers").write_text("".join(lines))
    body = {k: v for k, v in json.loads(mock.seen_body).items() if k not in ("max_tokens", "metadata", "stream")}
    headers = {name: value for name, value in mock.seen_headers.items() if name.startswith("anthropic-")}
    http = Api(bench.url, "local", KEY).http
    tokens = ok(http.post("/v1/messages/count_tokens?beta=true", json=body, headers=headers))["input_tokens"]
    assert tokens > len(mock.seen_body) / 10, f"only {tokens} tokens in {len(mock.seen_body)} bytes"
    return f"{tokens} tokens in {len(mock.seen_body)} bytes"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command")
    parser.add_argument("--only", type=lambda names: names.split(","), default=list(CHECKS), help=", ".join(CHECKS))
    parser.add_argument("--save", type=Path, help="a folder for Claude Code's full request and its headers")
    parser.add_argument("--installed", type=Path, required=True, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.only) - set(CHECKS):
        parser.error(f"no such check: {', '.join(unknown)}")
    passed = 0
    with tempfile.TemporaryDirectory() as folder, Server(args.command, Path(folder)) as server:
        for name in args.only:
            scratch, start = Path(folder, "clients", name), time.monotonic()
            (scratch / "home").mkdir(parents=True)
            try:
                verdict, detail = "ok  ", CHECKS[name](Bench(server.url, args.installed, scratch, args.save))
                passed += 1
            except Exception as error:
                verdict, detail = "FAIL", f"{type(error).__name__} {error}"
            print(f"{verdict} {name} ({time.monotonic() - start:.0f} s): {' '.join(str(detail).split())[:400]}")
    print(f"{passed}/{len(args.only)}")
    return 0 if passed == len(args.only) else 1


if __name__ == "__main__":
    sys.exit(main())
