"""Batches and files at full size, through crashes, and on a full disk. Linux only.

    ./py storage.py ANTIPHON [--only NAME,NAME]

ANTIPHON is an optimised binary, which is run on a script. For the full disk this mounts a small tmpfs in a
namespace of its own, with `unshare`.
"""

import argparse
import json
import os
import shlex
import sqlite3
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from signal import SIGKILL
from tempfile import TemporaryDirectory
from time import monotonic, sleep

import httpx

from api import Api, ok, prose
from server import Server

BATCHES, MAX_MIB, MAX_WAIT_S, TIME_LIMIT_S = "/v1/messages/batches", 300, 1.0, 300
REPLY = "Noted."


class Rig:
    """Servers on one data folder, which log to another."""

    def __init__(self, binary: str, folder: Path) -> None:
        self.folder, self.data, self.servers = folder, folder / "data", list[Server]()
        self.data.mkdir()
        script = folder / "script.json"
        script.write_text(json.dumps([{"content": REPLY, "times": 10**9}]))
        flags = ["--script", str(script), "--data-dir", str(self.data), "--api-key", "test-key", "--port", "{port}"]
        self.command = shlex.join([binary, "serve", *flags])

    def start(self) -> Api:
        self.servers.append(Server(self.command, self.folder).__enter__())
        return Api(self.servers[-1].url, "script", "test-key")

    def wait_for_results(self, count: int) -> None:
        """The API shows no progress before the end, so this looks into the database."""
        with closing(sqlite3.connect(self.data / "antiphon.db")) as database:
            wait(lambda: database.execute("SELECT max(succeeded) FROM batches").fetchone()[0] >= count)

    def answers(self) -> int:
        with (self.folder / "server.log").open() as log:
            return sum(" 200 end_turn " in line and BATCHES in line for line in log)

    def peak_mib(self) -> int:
        peak = self.servers[-1].peak_mib()
        assert peak <= MAX_MIB, f"{peak} MiB"
        return peak


def wait(condition: Callable[[], bool]) -> None:
    deadline = monotonic() + TIME_LIMIT_S
    while not condition():
        assert monotonic() < deadline, "timed out"
        sleep(0.02)


def post(api: Api, count: int, size: int = 50) -> httpx.Response:
    params = json.dumps(api.body(prose(size // 5 + 10, 0)[:size], temperature=...))

    def body() -> Iterator[bytes]:
        for first in range(0, count, 100):
            items = (f'{{"custom_id":"n{n}","params":{params}}}' for n in range(first, min(count, first + 100)))
            yield (("," if first else '{"requests":[') + ",".join(items)).encode()
        yield b"]}"

    return api.http.post(BATCHES, content=body())


def finish(api: Api, batch: str, count: int, reply: str = REPLY) -> None:
    """Waits for the end, and checks that each id has exactly one result, and the right one."""
    wait(lambda: ok(api.http.get(f"{BATCHES}/{batch}"))["processing_status"] == "ended")
    ids = []
    with api.http.stream("GET", f"{BATCHES}/{batch}/results") as response:
        for line in map(json.loads, response.iter_lines()):
            assert line["result"]["message"]["content"][0]["text"] == reply, line
            ids.append(line["custom_id"])
    assert sorted(ids) == sorted(f"n{n}" for n in range(count)), f"{len(ids)} results for {len(set(ids))} ids"


def scale(rig: Rig) -> str:
    api, seconds = rig.start(), []
    for count in (10_000, 100_000):
        start = monotonic()
        finish(api, ok(post(api, count))["id"], count)
        seconds.append(monotonic() - start)
    figure = f"10,000 items in {seconds[0]:.1f} s, 100,000 in {seconds[1]:.1f} s"
    assert seconds[1] < 15 * seconds[0], figure
    assert post(api, 100_001).status_code == 400
    return f"{figure}; {rig.peak_mib()} MiB"


def kills(rig: Rig) -> str:
    api, count = rig.start(), 100_000
    batch = ok(post(api, count))["id"]
    for done in (0, 30_000, 70_000):
        rig.wait_for_results(done)
        assert ok(api.http.get(f"{BATCHES}/{batch}"))["processing_status"] == "in_progress"
        rig.servers[-1].stop(SIGKILL)
        api = rig.start()
    finish(api, batch, count)
    return f"{count} results after 3 kills; {rig.answers() - count} items ran twice; {rig.peak_mib()} MiB"


def two_servers(rig: Rig) -> str:
    first, count = rig.start(), 20_000
    batch = ok(post(first, count))["id"]
    rig.wait_for_results(1)
    second = rig.start()
    other = ok(post(second, 1000))["id"]
    rig.wait_for_results(count // 2)
    rig.servers[0].stop(SIGKILL)
    assert ok(second.http.get(f"{BATCHES}/{batch}"))["processing_status"] == "in_progress"
    finish(second, batch, count)
    finish(second, other, 1000)
    twice = rig.answers() - count - 1000
    assert twice <= 32, f"{twice} items ran twice"
    return f"the second took over; {twice} items ran twice"


@contextmanager
def bystander(api: Api) -> Iterator[list[float]]:
    """Times calls that need the database, for as long as the block runs."""
    waits, is_over = list[float](), False

    def call() -> None:
        while not is_over:
            waits.append(api.http.get("/v1/files").raise_for_status().elapsed.total_seconds())
            sleep(0.02)

    with ThreadPoolExecutor(1) as pool:
        calling = pool.submit(call)
        try:
            yield waits
        finally:
            is_over = True
        calling.result()
    assert max(waits) < MAX_WAIT_S, f"another caller waited {max(waits):.2f} s"


def largest(rig: Rig) -> str:
    api, count, reply = rig.start(), 10_000, "Noted. " * 8
    ok(api.http.delete("/script"))
    ok(api.http.post("/script", json=[{"content": reply, "times": count}]))
    with bystander(api) as waits:
        start = monotonic()
        batch = ok(post(api, count, 26_500))["id"]
        taken_in = monotonic() - start
        finish(api, batch, count, reply)
        with (rig.folder / "big").open("w+b") as big:
            big.truncate(499 << 20)
            assert ok(api.http.post("/v1/files", files={"file": big}))["size_bytes"] == 499 << 20
    return (
        f"a 254 MiB batch taken in in {taken_in:.1f} s, then a 499 MiB file; {rig.peak_mib()} MiB; "
        f"another caller waited at most {max(waits):.2f} s"
    )


def full_disk(rig: Rig) -> str:
    def upload(size: int) -> httpx.Response:
        return api.http.post("/v1/files", files={"file": ("a.txt", b"word" * (size // 4))})

    def refuses(send: Callable[[], httpx.Response]) -> str:
        """The server may hang up before it has been sent everything, so the bodies here are small."""
        response = send()
        assert response.status_code == 500, f"{response.status_code} {response.text}"
        return str(response.json()["error"]["message"])

    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "small", rig.data], check=True)
    api, count, filler = rig.start(), 10_000, rig.data / "filler"
    file, batch = ok(upload(40_000))["id"], ok(post(api, count))["id"]
    subprocess.run(["dd", "if=/dev/zero", f"of={filler}", "bs=64k"], capture_output=True)
    messages = {refuses(lambda: upload(20_000)), refuses(lambda: post(api, 100))}
    wait(lambda: "held up" in (rig.folder / "server.log").read_text())
    assert api.create(temperature=...)["content"][0]["text"] == REPLY, "a plain request needs no disk"
    rig.servers[-1].stop(SIGKILL)
    filler.unlink()
    api = rig.start()
    finish(api, batch, count)
    assert [[it["id"] for it in ok(api.http.get(path))["data"]] for path in ("/v1/files", BATCHES)] == [[file], [batch]]
    assert api.count([{"type": "document", "source": {"type": "file", "file_id": file}}]) >= 10_000
    rig.servers[-1].stop(SIGKILL)
    subprocess.run(["umount", rig.data], check=True)
    return f"{' | '.join(messages)}; the file and all {count} results were kept"


CASES = {run.__name__: run for run in (scale, kills, two_servers, largest, full_disk)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("--only", type=lambda names: names.split(","), default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--unshared", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if "full_disk" in args.only and not args.unshared:
        os.execvp("unshare", ["unshare", "-rm", sys.executable, *sys.argv, "--unshared"])
    passed = 0
    for name in args.only:
        with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            rig = Rig(args.binary, Path(folder))
            try:
                print(f"ok   {name}: {CASES[name](rig)}")
                passed += 1
            except Exception as error:
                print(f"FAIL {name}: {type(error).__name__} {error}")
            finally:
                for server in rig.servers:
                    server.stop(SIGKILL)
    print(f"{passed}/{len(args.only)}")
    return 0 if passed == len(args.only) else 1


if __name__ == "__main__":
    sys.exit(main())
