"""Times what a server does before a model runs, at a usual size and at ten times that.

    ./py timings.py ANTIPHON MODEL [NAME...]

Each figure is the fastest of three HTTP calls, with text that the server has not seen. A stream begins once its
prompt is rendered and its grammar compiled. It fails if ten times the
input takes over twenty times as long.
"""

import argparse
import json
import shlex
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from api import Api, Json, assistant, prose, text, user
from gateway import WHOLE
from mock import Mock
from server import Server

COUNT, CREATE = "/v1/messages/count_tokens", "/v1/messages"


def conversation(turns: int) -> Json:
    messages = [user(prose(20))]
    for n in range(turns // 2):
        messages.append(assistant([{"type": "tool_use", "id": f"toolu_{n}", "name": "t0", "input": {"v0": prose(10)}}]))
        messages.append(user([{"type": "tool_result", "tool_use_id": f"toolu_{n}", "content": prose(50)}]))
    return {"messages": messages, "system": [text(prose(600), cache=True)], "cache_control": {"type": "ephemeral"}}


def schema(fields: int) -> Json:
    properties = {f"v{n}": {"enum": prose(10).split()} for n in range(fields)}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def tools(count: int) -> Json:
    return {"tools": [{"name": f"t{n}", "description": prose(50), "input_schema": schema(3)} for n in range(count)]}


def formatted(fields: int) -> Json:
    return {"output_config": {"format": {"type": "json_schema", "schema": schema(fields)}}}


def agent(turns: int) -> Json:
    return conversation(turns) | tools(1)


@dataclass
class Case:
    model: str
    path: str
    size: int
    unit: str
    fields: Callable[[int], Json]


CASES = {
    "count_tokens, text": Case("local", COUNT, 10_000, "words", lambda n: {"messages": [user(prose(n))]}),
    "count_tokens, turns": Case("local", COUNT, 1000, "turns", agent),
    "count_tokens, tools": Case("local", COUNT, 30, "tools", tools),
    "first event, tools": Case("local", CREATE, 3, "tools", lambda n: tools(n) | {"stream": True}),
    "first event, format": Case("local", CREATE, 12, "fields", lambda n: formatted(n) | {"stream": True}),
    "validation and ledger": Case("script", CREATE, 1000, "turns", agent),
    "translation": Case("bench", CREATE, 1000, "turns", agent),
    "relay": Case("claude-sonnet-5", CREATE, 1000, "turns", agent),
}


def milliseconds(api: Api, case: Case, size: int) -> float:
    unwanted: Json = {"temperature": ...} | ({"max_tokens": ...} if case.path == COUNT else {})
    body = json.dumps(api.body(prose(10), model=case.model, **case.fields(size), **unwanted))
    began = time.perf_counter()
    with api.http.stream("POST", case.path, content=body) as response:
        assert response.is_success, response.read()
        return (time.perf_counter() - began) * 1000


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("antiphon")
    parser.add_argument("model")
    parser.add_argument("names", nargs="*", help="; ".join(CASES))
    args, upstream, is_linear = parser.parse_args(), Mock(), True
    upstream.canned = {"status": 200, "response": WHOLE}
    command = (
        f"{shlex.join([args.antiphon, 'serve', '--model', args.model])} --alias local --context 8192 --threads 1"
        f" --script {{dir}}/script.json --openai {upstream.url}/v1 --anthropic {upstream.url}"
        " --port {port} --data-dir {dir}"
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "script.json").write_text(json.dumps([{"content": "Done.", "times": 100}]))
        began = time.perf_counter()
        with Server(command, Path(folder)) as server:
            print(f"ready in {time.perf_counter() - began:.2f} s")
            api = Api(server.url, "local", "test-key")
            for name in args.names or CASES:
                case = CASES[name]
                usual, tenfold = (min(milliseconds(api, case, case.size * n) for _ in range(3)) for n in (1, 10))
                print(f"| {name} | {case.size:,} {case.unit} | {usual:.1f} ms | {tenfold:.0f} ms |")
                is_linear &= tenfold <= 20 * usual
            print(f"peak {server.peak_mib()} MiB")
    return 0 if is_linear else 1


if __name__ == "__main__":
    sys.exit(main())
