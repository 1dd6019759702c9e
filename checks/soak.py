"""Mixed traffic for a long time on one server, whose memory, descriptors and threads must stay level. Linux only.

    ./py soak.py ANTIPHON MODEL [--minutes N] [--pause SECONDS]

The server has a local MODEL, an OpenAI-compatible upstream and a relay; the last two lead to mocks. Its caches are
made small, so that they are full within the first half, whose peak the last quarter is compared with.
"""

import argparse
import json
import random
import shlex
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from api import Api, Json, assistant, ok, prose, text, text_of, user
from gateway import STREAM, WHOLE, long_conversation
from mock import Mock
from server import Server

#: How far each may rise.
SLACK = {"MiB": 16, "descriptors": 16, "threads": 16}
USAGE = {"input_tokens": 9, "output_tokens": 2}
MESSAGE = {"id": "msg_1", "type": "message", "role": "assistant", "model": "claude-sonnet-5", "usage": USAGE}
RELAYED = MESSAGE | {"content": [text("Hi")], "stop_reason": "end_turn"}
AGENT = long_conversation()


def conversation(api: Api) -> None:
    turns: list[Json] = []
    system = [text(prose(450, random.randrange(20)), cache=True)]
    for _ in range(3):
        turns.append(user(prose(20)))
        reply = api.stream(system=system, messages=turns, cache_control={"type": "ephemeral"}, max_tokens=8)
        turns.append(assistant(reply.text.strip() or "Yes."))


def schema() -> Json:
    name = f"field_{random.randrange(10**6)}"
    return {"type": "object", "properties": {name: {"type": "boolean"}}, "additionalProperties": False}


def tool_call(api: Api) -> None:
    tools = [{"name": "note", "input_schema": schema()}]
    assert api.create(tools=tools, tool_choice={"type": "any"}, max_tokens=60)["stop_reason"] == "tool_use"


def structured(api: Api) -> None:
    json.loads(
        text_of(api.create(output_config={"format": {"type": "json_schema", "schema": schema()}}, max_tokens=60))
    )


def hang_up(api: Api) -> None:
    body = api.body(prose(random.choice([10, 200])), stream=True, max_tokens=500)
    with api.http.stream("POST", "/v1/messages", json=body) as response:
        assert next(response.iter_lines()) == "event: message_start"


def batch_on_a_file(api: Api) -> None:
    file = ok(api.http.post("/v1/files", files={"file": ("a.txt", prose(30).encode())}))["id"]
    params = api.body([{"type": "document", "source": {"type": "file", "file_id": file}}], max_tokens=2)
    requests = [{"custom_id": f"n{n}", "params": params} for n in range(5)]
    path = "/v1/messages/batches/" + ok(api.http.post("/v1/messages/batches", json={"requests": requests}))["id"]
    while (batch := ok(api.http.get(path)))["processing_status"] != "ended":
        time.sleep(0.2)
    assert batch["request_counts"]["succeeded"] == len(api.http.get(f"{path}/results").text.splitlines()) == 5
    ok(api.http.delete(path))
    ok(api.http.delete(f"/v1/files/{file}"))


def count(api: Api) -> None:
    assert api.count(prose(500)) > 500


def refused(api: Api) -> None:
    faults: list[Json] = [{"max_tokens": -1}, {"messages": [user(prose(10_000))]}, {prose(10): 1}]
    assert api.post(**random.choice(faults)).status_code == 400


def translated(api: Api) -> None:
    fields = random.choice([{}, {"stream": True}, AGENT])
    response = api.post(prose(50), model="bench", max_tokens=400, metadata={"user_id": prose(10)}, **fields)
    assert "w299" in response.text, response.text[:200]


def relayed(api: Api) -> None:
    assert api.create(model="claude-sonnet-5", system=[text(prose(600), cache=True)]) == RELAYED


def watched(api: Api) -> None:
    api.http.get(random.choice(["/metrics", "/inspector/requests", "/v1/files"])).raise_for_status()


Task = Callable[[Api], None]
ON_THE_MODEL: list[Task] = [conversation, tool_call, structured, hang_up, batch_on_a_file]
QUICK: list[Task] = [count, refused, watched, *[translated, relayed] * 5]


def keep_calling(api: Api, tasks: list[Task], pause: float, until: float) -> Counter[str]:
    done = Counter[str]()
    while time.monotonic() < until:
        task = random.choice(tasks)
        task(api)
        done[task.__name__] += 1
        time.sleep(random.uniform(0, 2 * pause))
    return done


def holdings(server: Server) -> dict[str, int]:
    process = Path(f"/proc/{server.process.pid}")
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    descriptors = len(list((process / "fd").iterdir()))
    return {"MiB": int(status["VmRSS"].split()[0]) >> 10, "descriptors": descriptors, "threads": int(status["Threads"])}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("antiphon")
    parser.add_argument("model")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--pause", type=float, default=1, help="the mean rest of a caller of the model")
    args = parser.parse_args()
    engine, anthropic = Mock(), Mock()
    engine.canned = {"status": 200, "sse": STREAM, "response": WHOLE}
    anthropic.canned = {"status": 200, "response": RELAYED}
    command = (
        f"{shlex.join([args.antiphon, 'serve', '--model', args.model])} --alias local --context 4096 --threads 1"
        f" --ram-cache-mib 32 --disk-cache-mib 64 --openai {engine.url}/v1 --anthropic {anthropic.url}"
        " --api-key test-key --api-key other-key --port {port} --data-dir {dir}"
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(command, Path(folder)) as server,
        ThreadPoolExecutor(4) as pool,
    ):
        until, samples = time.monotonic() + 60 * args.minutes, []
        callers = [
            pool.submit(keep_calling, Api(server.url, "local", key), tasks, pause, until)
            for key in ("test-key", "other-key")
            for tasks, pause in [(ON_THE_MODEL, args.pause), (QUICK, args.pause / 50)]
        ]
        while not any(caller.done() for caller in callers):
            samples.append(holdings(server))
            time.sleep(1)
        print(dict(sum((caller.result() for caller in callers), Counter[str]())))
    is_level = True
    for name, slack in SLACK.items():
        quarters = [samples[n * len(samples) // 4 : (n + 1) * len(samples) // 4] for n in range(4)]
        peaks = [max(sample[name] for sample in quarter) for quarter in quarters]
        print(f"peak {name} by quarter: {peaks}")
        is_level &= peaks[3] <= max(peaks[:2]) + slack
    return 0 if is_level else 1


if __name__ == "__main__":
    sys.exit(main())
