"""Sets antiphon's Rust client beside the official `anthropic` crate, and runs that crate against antiphon's server.

    checks/py checks/official-rust/run.py FOLDER [--antiphon BINARY]

FOLDER holds the builds. A side that has no build there yet is built from clean, and timed.
"""

import argparse
import json
import os
import pwd
import resource
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))
from server import Server  # noqa: E402

SIDES = ("official", "ours")
ROUNDS = 7
PIECE = "some text "
# Name, block type, deltas, and events in each HTTP chunk.
STREAMS = [
    ("text, in bulk", "text", 500_000, 500),
    ("text, a chunk per event", "text", 500_000, 1),
    ("1 MB tool argument", "tool_use", 100_000, 500),
    ("10 MB tool argument", "tool_use", 1_000_000, 500),
]


def timed(argv: list[str], env: dict[str, str]) -> tuple[str, float, float]:
    """A command's output, and its wall and CPU seconds. It runs in /, where no checkout's cargo settings apply."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    output = subprocess.run(argv, env=env, cwd="/", check=True, stdout=subprocess.PIPE, text=True).stdout
    wall, after = time.monotonic() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    return output, wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def cargo(target: Path, *arguments: str) -> tuple[str, float, float]:
    # checks/py hides the real home, where the toolchain and the downloaded crates are.
    env = os.environ | {"HOME": pwd.getpwuid(os.getuid()).pw_dir, "CARGO_TARGET_DIR": str(target)}
    return timed(["cargo", *arguments, "--quiet", "--manifest-path", str(HERE / "Cargo.toml")], env)


def client_env(url: str) -> dict[str, str]:
    return {"HOME": "/nonexistent", "ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "test-key"}


def build(folder: Path) -> None:
    cargo(folder, "fetch")
    for side in SIDES:
        if not (folder / side).exists():
            _, wall, cpu = cargo(folder / side, "build", "--release", "-p", side, "--bin", f"{side}-hello")
            print(f"{side}: a clean release build of hello took {wall:.0f} s, and {cpu:.0f} CPU s")
    for side in SIDES:
        cargo(folder / side, "build", "--release", "-p", side, "--bin", f"{side}-stream")


def events(kind: str, deltas: int) -> list[bytes]:
    def event(name: str, **fields: Any) -> bytes:
        return f"event: {name}\ndata: {json.dumps({'type': name} | fields, separators=(',', ':'))}\n\n".encode()

    def delta(**fields: str) -> bytes:
        return event("content_block_delta", index=0, delta=fields)

    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage}
    block: dict[str, Any]
    if kind == "text":
        block, stop = {"type": kind, "text": ""}, "end_turn"
        middle = [delta(type="text_delta", text=PIECE)] * deltas
    else:
        block, stop = {"type": kind, "id": "toolu_1", "name": "write", "input": {}}, kind
        first, piece, last = (delta(type="input_json_delta", partial_json=it) for it in ('{"text":"', PIECE, '"}'))
        middle = [first, *[piece] * deltas, last]
    return [
        event("message_start", message=message),
        event("content_block_start", index=0, content_block=block),
        *middle,
        event("content_block_stop", index=0),
        event("message_delta", delta={"stop_reason": stop}, usage=usage),
        event("message_stop"),
    ]


@contextmanager
def serving(stream: list[bytes], per_chunk: int) -> Iterator[str]:
    chunks = (b"".join(stream[start : start + per_chunk]) for start in range(0, len(stream), per_chunk))
    body = b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in [*chunks, b""])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["content-length"]))
            head = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
            self.wfile.writelines([head, body])

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def race(folder: Path) -> None:
    print(f"Million events per CPU second of the whole client process, median of {ROUNDS}:")
    for name, kind, deltas, per_chunk in STREAMS:
        stream = events(kind, deltas)
        rates: dict[str, list[float]] = {side: [] for side in SIDES}
        with serving(stream, per_chunk) as url:
            for side in SIDES * ROUNDS:
                output, _, cpu = timed([str(folder / side / "release" / f"{side}-stream")], client_env(url))
                assert output.split() == [str(len(stream)), str(deltas * len(PIECE))], f"{side} read {output}"
                rates[side].append(len(stream) / cpu / 1e6)
        official, ours = (sorted(rates[side])[ROUNDS // 2] for side in SIDES)
        print(f"  {name:24} official {official:.2f}  ours {ours:.2f}  ({ours / official:.2f}x)")


def judge(folder: Path, antiphon: Path) -> None:
    arguments = ["test", "--release", "-p", "official", "--test", "server", "--no-run"]
    messages, _, _ = cargo(folder / "official", *arguments, "--message-format", "json-render-diagnostics")
    artifacts = map(json.loads, messages.splitlines())
    test = next(it["executable"] for it in artifacts if it.get("target", {}).get("kind") == ["test"])
    command = shlex.join([str(antiphon), "serve", "--script", str(HERE / "official/tests/script.json")])
    with tempfile.TemporaryDirectory() as scratch, Server(command + " --port {port}", Path(scratch)) as server:
        subprocess.run([test], env=client_env(server.url), check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--antiphon", type=Path, help="the binary whose server the official crate is run against")
    args = parser.parse_args()
    build(args.folder.resolve())
    race(args.folder.resolve())
    if args.antiphon:
        judge(args.folder.resolve(), args.antiphon.resolve())


if __name__ == "__main__":
    main()
