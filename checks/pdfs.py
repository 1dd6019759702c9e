"""Compares the text that a model is given for each PDF with what poppler's `pdftotext` reads in it.

    ./py pdfs.py ANTIPHON FILE... [--show]

A file passes if it is refused by name, or if nine in ten of the words on each side are on the other too.
"""

import argparse
import base64
import json
import re
import shlex
import subprocess
import sys
import unicodedata
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from api import Api
from mock import Mock
from server import Server

OUR_OWN = re.compile(r"^(</?document>|\[Page \d+\]|\[Picture, not shown\])$", re.MULTILINE)
# Chinese and Japanese have no spaces, so each character counts as a word.
WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")
ENOUGH = 0.9


def words(text: str) -> Counter[str]:
    return Counter(WORD.findall(unicodedata.normalize("NFKC", re.sub(r"-\n\s*", "", text))))


def judge(api: Api, upstream: Mock, file: Path, show: bool) -> tuple[bool, str]:
    source = {"type": "base64", "media_type": "application/pdf", "data": base64.b64encode(file.read_bytes()).decode()}
    first, again = (api.post([{"type": "document", "source": source}]) for _ in range(2))
    if first.status_code != 200:
        message = first.json()["error"]["message"]
        return first.status_code == 400 and "PDF" in message, message
    content = json.loads(upstream.seen_body)["messages"][0]["content"]
    text = OUR_OWN.sub("", content if isinstance(content, str) else content[0]["text"])
    if show:
        print(text)
    ours, theirs = words(text), words(subprocess.check_output(["pdftotext", file, "-"], text=True))
    right, found = ((ours & theirs).total() / max(1, side.total()) for side in (ours, theirs))
    times = f"{first.elapsed.total_seconds():.2f} s, then {again.elapsed.total_seconds():.2f} s"
    return min(right, found) >= ENOUGH, f"{ours.total()} words, {right:.1%} right, {found:.1%} found; {times}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--show", action="store_true", help="print the text too")
    args = parser.parse_args()
    upstream, passed = Mock(), 0
    chunk = {"choices": [{"index": 0, "delta": {"content": "Read."}, "finish_reason": "stop"}]}
    upstream.canned = {"status": 200, "sse": f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"}
    command = f"{shlex.quote(args.binary)} serve --openai {upstream.url}/v1 --port {{port}} --data-dir {{dir}}"
    with TemporaryDirectory() as folder, Server(command, Path(folder)) as server:
        for file in args.files:
            is_fine, figure = judge(Api(server.url, "bench", "test-key"), upstream, file, args.show)
            print(f"{'ok  ' if is_fine else 'FAIL'} {file.name}: {figure}")
            passed += is_fine
    print(f"{passed}/{len(args.files)}")
    return 0 if passed == len(args.files) else 1


if __name__ == "__main__":
    sys.exit(main())
