"""Whether two servers on one Redis hold one limit, under far more load than it allows.

    ./py limits.py ANTIPHON [--seconds N] [--redis-server PROGRAM]

Each kind of limit gets a key of its own. What gets through is compared with a full bucket plus its refill,
and with what `antiphon usage` has recorded on both servers.
"""

import argparse
import json
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx

from server import Server, free_port

TOLERANCE = 0.05
# The flag, its limit, and the column of `antiphon usage` that it bounds.
LIMITS = [("--rpm", 300, "requests"), ("--itpm", 60_000, "input_tokens"), ("--otpm", 9_000, "output_tokens")]
BODY = {"model": "script", "max_tokens": 100, "messages": [{"role": "user", "content": "word " * 150}]}


@contextmanager
def redis(program: str, folder: Path) -> Iterator[str]:
    port = free_port()
    argv = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(argv, cwd=folder, stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.02)
            yield f"redis://127.0.0.1:{port}"
        finally:
            process.terminate()


def spend(url: str, key: str, column: str, until: float) -> int:
    spent = 0
    with httpx.Client(headers={"x-api-key": key, "anthropic-version": "2023-06-01"}) as client:
        while time.monotonic() < until:
            response = client.post(f"{url}/v1/messages", json=BODY)
            if response.status_code == 429:
                time.sleep(0.1)
            else:
                spent += (response.raise_for_status().json()["usage"] | {"requests": 1})[column]
    return spent


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("antiphon")
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--redis-server", default="redis-server")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch, redis(args.redis_server, Path(scratch)) as store:
        folders = [Path(tempfile.mkdtemp(dir=scratch)) for _ in range(2)]
        script = Path(scratch, "script.json")
        script.write_text(json.dumps([{"content": "word " * 25, "times": 10**9}]))

        def antiphon(folder: Path, *words: str) -> str:
            argv = [args.antiphon, *words, "--data-dir", str(folder), "--redis", store]
            return subprocess.run(argv, check=True, capture_output=True, text=True).stdout

        with ExitStack() as stack:
            serve = shlex.join([args.antiphon, "serve", "--script", str(script), "--redis", store])
            urls = [stack.enter_context(Server(serve + " --port {port} --data-dir {dir}", f)).url for f in folders]
            keys = [antiphon(folders[0], "keys", "create", name, flag, str(n)).strip() for flag, n, name in LIMITS]
            pool = stack.enter_context(ThreadPoolExecutor(4 * len(LIMITS)))
            until = time.monotonic() + args.seconds
            loads = [
                [pool.submit(spend, url, key, column, until) for url in urls * 2]
                for key, (_, _, column) in zip(keys, LIMITS, strict=True)
            ]
        rows = [json.loads(line) for folder in folders for line in antiphon(folder, "usage", "--json").splitlines()]

    print("limit | allowed | spent | error | on each server | recorded")
    failed = False
    for (flag, limit, column), load in zip(LIMITS, loads, strict=True):
        each = [sum(task.result() for task in load[server::2]) for server in range(2)]
        allowed, recorded = limit * (1 + args.seconds / 60), sum(r[column] for r in rows if r["key_name"] == column)
        error = sum(each) / allowed - 1
        print(f"{flag} {limit} | {allowed:.0f} | {sum(each)} | {error:+.1%} | {each} | {recorded}")
        failed |= abs(error) > TOLERANCE or recorded != sum(each) or not all(each)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
