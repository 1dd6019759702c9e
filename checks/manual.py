"""Runs each Python block of the manual, as it is written, against a scripted server.

    ./py manual.py BINARY

The manual's other examples are checked by crates/antiphon/src/manual_tests.rs.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from api import Json
from server import Server

ROOT = Path(__file__).resolve().parent.parent
WEATHER_CALL: Json = {"content": [{"type": "tool_use", "name": "get_weather", "input": {"city": "Paris"}}]}

# For each page with Python in it: what the server answers, and what a block must then print.
SCENES: dict[str, tuple[list[Json | str], str]] = {
    "README.md": ([WEATHER_CALL, "It is raining."], "get_weather('Paris')\nIt is raining.\n"),
    "docs/batches.md": (["At six."], "hours At six.\n"),
}


def fault(binary: str, page: str, block: str) -> str | None:
    if page not in SCENES:
        return "SCENES has no script for this page"
    answers, expected = SCENES[page]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "script.json").write_text(json.dumps(answers))
        (folder / "example.py").write_text(block, encoding="utf-8")
        command = shlex.quote(binary) + " serve --script {dir}/script.json --port {port} --data-dir {dir}"
        with Server(command, folder) as server:
            env = {"HOME": name, "ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_API_KEY": "dummy"}
            argv = [sys.executable, "example.py"]
            done = subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True, timeout=120)
    if done.returncode != 0:
        return done.stderr
    return None if done.stdout == expected else f"printed {done.stdout!r}, not {expected!r}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary")
    args = parser.parse_args()
    faults: list[str | None] = []
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]):
        page = path.relative_to(ROOT).as_posix()
        for block in re.findall(r"```python\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL):
            faults.append(fault(args.binary, page, block))
            print(f"{page}: {'ok' if faults[-1] is None else faults[-1]}")
    return 0 if faults and all(found is None for found in faults) else 1


if __name__ == "__main__":
    sys.exit(main())
