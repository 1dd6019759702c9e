"""Holds the routing against two real engines.

    ./py fleet.py BINARY 'COMMAND' [--only kill,reuse] [--seed N] [--runs N]

COMMAND starts an OpenAI-compatible engine on {port} that serves the model `bench`.

    kill    killing a replica under load fails no request that had not begun to stream, and it rejoins
    reuse   on the `agents` workload, two replicas reuse at least as many tokens as one alone
"""

import argparse
import random
import re
import shlex
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from api import Api, prose
from server import Server
from workloads import STORY, agents

CALLERS = 6
PHASE_SECONDS = 4


@contextmanager
def fleet(binary: str, command: str, size: int) -> Iterator[tuple[Api, Server, list[Server]]]:
    with ExitStack() as stack:

        def start(command: str) -> Server:
            return stack.enter_context(Server(command, Path(stack.enter_context(tempfile.TemporaryDirectory()))))

        replicas = [start(command) for _ in range(size)]
        upstreams = " ".join(f"--openai {replica.url}/v1" for replica in replicas)
        gateway = start(f"{shlex.quote(binary)} serve {upstreams} --port {{port}} --data-dir {{dir}}")
        yield Api(gateway.url, "bench", "test-key"), gateway, replicas


def answered_by(gateway: Server, replica: Server) -> int:
    return len(re.findall(rf' 200 (?:end_turn|max_tokens) .*upstream="{replica.url}/v1"', gateway.log.read_text()))


def outcome(api: Api, streamed: bool) -> str:
    response = api.post(f"{prose(20)} {STORY} it.", max_tokens=32, stream=streamed)
    if response.status_code != 200:
        return f"FAILED with {response.status_code}"
    if not streamed:
        return "whole"
    events = re.findall(r"^event: (\w+)", response.text, re.MULTILINE)
    if events[-1] == "error" and "content_block_delta" in events:
        return "cut after it had begun"
    return "whole" if events[-1] == "message_stop" else f"FAILED after {events}"


def kill(binary: str, command: str) -> bool:
    with fleet(binary, command, 2) as (api, gateway, (victim, _)), ThreadPoolExecutor(CALLERS) as pool:
        done = threading.Event()

        def call(streamed: bool) -> Counter[str]:
            return Counter(outcome(api, streamed) for _ in iter(done.is_set, True))

        callers = [pool.submit(call, n % 2 == 0) for n in range(CALLERS)]
        try:
            time.sleep(PHASE_SECONDS)
            victim.stop(signal.SIGKILL)
            time.sleep(PHASE_SECONDS)
            before = answered_by(gateway, victim)
            with victim:
                time.sleep(2 * PHASE_SECONDS)
                done.set()
                outcomes = sum((caller.result() for caller in callers), Counter[str]())
        finally:
            done.set()
        moved, after = gateway.log.read_text().count("gave way"), answered_by(gateway, victim) - before
    print(f"kill: {dict(outcomes)}; {moved} moved to the survivor; the victim answered {before}, and {after} once back")
    return all((moved, before, after)) and not any(name.startswith("FAILED") for name in outcomes)


def reused(binary: str, command: str, size: int, seed: int) -> int:
    with fleet(binary, command, size) as (api, gateway, replicas):
        agents(api, seed)
        gateway.stop(signal.SIGTERM)
        log = gateway.log.read_text()
        reused, sent = (sum(map(int, re.findall(rf" {field}=(\d+)", log))) for field in ("reused", "input"))
        shares = [answered_by(gateway, replica) for replica in replicas]
    print(f"reuse: seed {seed}, requests by replica {shares}: {reused} of {sent} tokens")
    return reused


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("command")
    parser.add_argument("--only", type=lambda names: names.split(","), default=["kill", "reuse"])
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--runs", type=int, default=1)
    args = parser.parse_args()
    passed = []
    for seed in range(args.seed, args.seed + args.runs):
        if "kill" in args.only:
            passed.append(kill(args.binary, args.command))
        if "reuse" in args.only:
            alone, routed = (reused(args.binary, args.command, size, seed) for size in (1, 2))
            passed.append(routed >= alone > 0)
    print(f"fleet: {sum(passed)}/{len(passed)}")
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
