"""Times the client commands and the agent's tools, at a usual size and at ten times that.

    ./py commands.py BINARY [NAME...]

Each runs against the script backend. The figures are the command's own CPU time and peak memory, from
the fastest of three runs. It fails if ten times the input takes over twenty times as long.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from api import Json
from server import Server

MODEL = "claude-sonnet-5-6"
SENTENCE = "The quick brown fox jumps over the lazy dog, and the dog does not mind at all.\n"


@dataclass
class Trial:
    arguments: list[str]
    #: What stdout must hold.
    expected: str
    replies: list[Json | str] = field(default_factory=lambda: ["Done."])
    runs: int = 3


def write_lines(path: Path, values: Iterable[Json]) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps(value) + "\n" for value in values)


def turns(count: int) -> Iterator[Json]:
    return ({"role": ["user", "assistant"][n % 2], "content": f"{n} {SENTENCE}"} for n in range(count))


def request(folder: Path, count: int) -> str:
    write_lines(folder / "body.json", [{"model": MODEL, "max_tokens": 9, "messages": list(turns(count + 1))}])
    return "body.json"


def ask(folder: Path, lines: int) -> Trial:
    (folder / "stdin").write_text(SENTENCE * lines)
    return Trial(["ask", "--max-tokens", "100000"], "The end", [SENTENCE * (lines // 10) + "The end"])


def batch(folder: Path, lines: int) -> Trial:
    params = {"model": MODEL, "max_tokens": 9, "messages": [{"role": "user", "content": SENTENCE * 4}]}
    write_lines(folder / "in.jsonl", ({"custom_id": f"request-{n}", "params": params} for n in range(lines)))
    return Trial(["batch", "in.jsonl"], f'"request-{lines - 1}"', [{"content": "Done.", "times": lines}], runs=1)


def resume(folder: Path, count: int, change_every: int = 10**9) -> Trial:
    def steps() -> Iterator[Json]:
        yield {"antiphon_history": 1}
        for n, turn in enumerate(turns(count)):
            if n % change_every == 0:
                yield {"preamble": {"model": MODEL, "system": f"Version {n}", "messages": []}}
            yield {"turn": turn}

    write_lines(folder / "history.jsonl", steps())
    return Trial(["agent", "--resume", "history.jsonl", "Go on"], "Done.")


def calling(tool: str, arguments: Json, expected: str) -> Trial:
    call: Json = {"content": [{"type": "tool_use", "name": tool, "input": arguments}]}
    return Trial(["agent", "--json", "--allow", "write", "Go"], expected, [call, "Done."])


def search(folder: Path, files: int, tool: str, pattern: str) -> Trial:
    for n in range(files):
        path = folder / f"{n // 500}/{n // 20}/{n}.rs"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(SENTENCE * 40)
    (folder / "z.md").write_text("A needle\n")
    return calling(tool, {"pattern": pattern}, "z.md")


def on_file(folder: Path, lines: int, tool: str, arguments: Json, expected: str) -> Trial:
    (folder / "a.txt").write_text(SENTENCE * lines + "A needle\n")
    return calling(tool, {"path": "a.txt", **arguments}, expected)


EDIT = {"old": "dog", "new": "dog dog", "all": True}
CASES: dict[str, tuple[int, str, Callable[[Path, int], Trial]]] = {
    "ask": (2000, "lines in", ask),
    "send": (1000, "turns", lambda at, n: Trial(["send", request(at, n)], "Done.")),
    "count": (1000, "turns", lambda at, n: Trial(["count", "--request", request(at, n)], "\n", [])),
    "check": (1000, "turns", lambda at, n: Trial(["check", request(at, n), "body.json"], "accepted", [])),
    "batch": (10_000, "lines", batch),
    "resume": (1000, "turns", resume),
    "resume-changed": (1000, "turns, with a new system prompt every ten", lambda at, n: resume(at, n, 10)),
    "glob": (5000, "files", lambda at, n: search(at, n, "glob", "*.md")),
    "grep": (5000, "files", lambda at, n: search(at, n, "grep", "need.e")),
    "read": (100_000, "lines", lambda at, n: on_file(at, n, "read", {"line": n}, "A needle")),
    "edit": (2000, "lines, all changed", lambda at, n: on_file(at, n, "edit", EDIT, "Saved")),
}


def measure(binary: str, url: str, size: int, prepare: Callable[[Path, int], Trial]) -> tuple[float, float]:
    """CPU seconds and MiB."""
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryDirectory() as home:
        folder, output, memory, figures = Path(name), Path(home, "stdout"), Path(home, "memory"), []
        (folder / "stdin").touch()
        trial = prepare(folder, size)
        for _ in range(trial.runs):
            httpx.post(f"{url}/script", json=trial.replies).raise_for_status()
            with (folder / "stdin").open() as stdin, output.open("w") as stdout:
                # A child of this process would start out with this process's peak memory as its own.
                argv = ["/usr/bin/time", "-f", "%M", "-o", str(memory), binary, *trial.arguments]
                environment = {"HOME": home, "ANTHROPIC_BASE_URL": url}
                child = subprocess.Popen(argv, cwd=folder, env=environment, stdin=stdin, stdout=stdout, stderr=stdout)
                _, status, usage = os.wait4(child.pid, 0)
            text = output.read_text()
            assert status == 0 and trial.expected in text, f"{trial.arguments}: {text[-500:]}"
            figures.append((usage.ru_utime + usage.ru_stime, int(memory.read_text()) / 1024))
        return min(figures)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", type=os.path.abspath)
    parser.add_argument("names", nargs="*", help=", ".join(CASES))
    args, linear = parser.parse_args(), True
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "script.json").write_text("[]")
        command = f"{args.binary} serve --script {{dir}}/script.json --port {{port}} --data-dir {{dir}}"
        with Server(command, Path(folder)) as server:
            for name in args.names or CASES:
                size, unit, prepare = CASES[name]
                usual, tenfold = (measure(args.binary, server.url, n, prepare) for n in (size, 10 * size))
                cells = [f"{seconds * 1000:.0f} ms, {mib:.0f} MiB" for seconds, mib in (usual, tenfold)]
                print(f"| `{name}` | {size:,} {unit} | {cells[0]} | {cells[1]} |")
                linear &= tenfold[0] <= 20 * usual[0]
    return 0 if linear else 1


if __name__ == "__main__":
    sys.exit(main())
