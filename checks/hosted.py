"""Holds the relay to Bedrock and Vertex against the official Python SDK, on a loopback mock.

    ./py hosted.py BINARY

Each call is made twice: by the SDK's client for the cloud, and by its plain client through `antiphon serve`.
The mock must see the same request, and the caller the same result. The SDK's signer must arrive at our signature.
It needs `anthropic[bedrock]`. All credentials are made up and stated, so none is ever searched for.
"""

import argparse
import base64
import datetime
import json
import struct
import sys
import tempfile
import threading
import unittest.mock
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import anthropic
from anthropic._cloud_clients.aws._auth import get_auth_headers

from api import Json
from server import Server

REGION = "us-east-1"
KEYS: Json = {"aws_access_key": "AKIDEXAMPLE", "aws_secret_key": "not/a+secret", "aws_session_token": "a session"}
STATED_KEYS = """
access-key-id = '{aws_access_key}'
secret-access-key = '{aws_secret_key}'
session-token = '{aws_session_token}'
""".format(**KEYS)
TOKEN = "made-up"
USAGE = {"input_tokens": 3, "output_tokens": 1}
MESSAGE = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": USAGE}
EVENTS: list[Json] = [
    {"type": "message_start", "message": MESSAGE},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "é猫🦀\n"}},
    {"type": "content_block_stop", "index": 0},
    {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 2}},
    {"type": "message_stop"},
]


@dataclass
class Seen:
    path: str
    headers: dict[str, str]
    body: bytes

    def meaning(self) -> tuple[str, Json, dict[str, str]]:
        body = json.loads(self.body)
        if "input" in body:
            body = json.loads(base64.b64decode(body["input"]["invokeModel"]["body"]))
        names = ["anthropic-beta", "anthropic-user-profile-id", "content-type", "x-amz-security-token", "x-api-key"]
        if "anthropic_version" not in body:
            names.append("anthropic-version")
        if not self.is_signed():
            names.append("authorization")
        return self.path, body, {name: self.headers[name] for name in names if name in self.headers}

    def is_signed(self) -> bool:
        return self.headers["authorization"].startswith("AWS4")

    def signature_by_sdk(self, url: str, service: str) -> str:
        names = self.headers["authorization"].split("SignedHeaders=")[1].split(",")[0].split(";")
        headers: Any = {name: self.headers[name] for name in names}
        moment = datetime.datetime.strptime(self.headers["x-amz-date"], "%Y%m%dT%H%M%SZ")
        with unittest.mock.patch("botocore.auth.get_current_datetime", return_value=moment):
            signed = get_auth_headers(
                method="POST", url=url + self.path, headers=headers, data=self.body,
                region=REGION, profile=None, service_name=service, **KEYS,
            )  # fmt: skip
        return signed["Authorization"]


def frame(event: Json) -> bytes:
    fields = {b":message-type": b"event", b":event-type": b"chunk", b":content-type": b"application/json"}
    headers = b"".join(bytes([len(k)]) + k + struct.pack(">BH", 7, len(v)) + v for k, v in fields.items())
    payload = json.dumps({"bytes": base64.b64encode(json.dumps(event).encode()).decode()}).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
    return message + struct.pack(">I", zlib.crc32(message))


class Cloud(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.seen: list[Seen] = []
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    server: Cloud

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.seen.append(Seen(self.path, {k.lower(): v for k, v in self.headers.items()}, body))
        kind, reply = "application/json", json.dumps(MESSAGE).encode()
        if self.path.endswith("-response-stream"):
            kind, reply = "application/vnd.amazon.eventstream", b"".join(map(frame, EVENTS))
        elif json.loads(body).get("stream"):
            kind = "text/event-stream"
            reply = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in EVENTS).encode()
        elif "count" in self.path:
            reply = b'{"inputTokens": 7}' if self.path.startswith("/model/") else b'{"input_tokens": 7}'
        self.send_response(200)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_: object) -> None:
        pass


@dataclass
class Platform:
    name: str
    sdk: Any
    #: The upstream's table in the config file.
    upstream: str
    #: Ids of models: the one given to the relay, and the one given to the SDK.
    models: list[tuple[str, str]]
    service: str = ""


def platforms(url: str) -> list[Platform]:
    aws: Json = {"aws_region": REGION, "max_retries": 0}
    arn = "arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/a b"
    runtime = [("claude-opus-5-5", "us.anthropic.claude-opus-5-5"), (arn, arn)]
    bedrock, mantle = (f"[serve.bedrock]\nregion = '{REGION}'\nurl = '{url}{path}'\n" for path in ("", "/anthropic"))
    return [
        Platform(
            "Bedrock, signed",
            anthropic.AnthropicBedrock(base_url=url, **aws, **KEYS),
            bedrock + STATED_KEYS,
            runtime,
            "bedrock",
        ),
        Platform(
            "Bedrock, token",
            anthropic.AnthropicBedrock(base_url=url, api_key=TOKEN, **aws),
            f"{bedrock}key = '{TOKEN}'",
            runtime,
        ),
        Platform(
            "Mantle, signed",
            anthropic.AnthropicBedrockMantle(base_url=f"{url}/anthropic", **aws, **KEYS),
            f"{mantle}mantle = true{STATED_KEYS}",
            [("claude-opus-5-5", "anthropic.claude-opus-5-5")],
            "bedrock-mantle",
        ),
        Platform(
            "Vertex",
            anthropic.AnthropicVertex(base_url=f"{url}/v1", region="us-east5", project_id="p", access_token=TOKEN),
            f"[serve.vertex]\nregion = 'us-east5'\nproject = 'p'\nurl = '{url}/v1'\nkey = '{TOKEN}'",
            [("claude-opus-5-5", "claude-opus-5-5"), ("claude-haiku-4-5", "claude-haiku-4-5@20251001")],
        ),
    ]


TURNS = [{"role": "user", "content": 'é猫🦀 "model": \\'}]
TOOLS = [{"name": "f", "input_schema": {"type": "object", "properties": {"model": {"minimum": 0.1}}}}]
THINKING = {"type": "enabled", "budget_tokens": 5000}
EXTRAS: Json = {"extra_headers": {"anthropic-beta": "a-2026,b-2027", "anthropic-user-profile-id": "u"}}
CALLS: dict[str, Callable[[Any, str], Any]] = {
    "create": lambda api, model: api.create(model=model, max_tokens=9, messages=TURNS, tools=TOOLS).to_dict(),
    "betas": lambda api, model: api.create(
        model=model, max_tokens=9, messages=TURNS, extra_body={"new": [1]}, **EXTRAS
    ).to_dict(),
    "stream": lambda api, model: [
        event.to_dict() for event in api.create(model=model, max_tokens=9, messages=TURNS, stream=True)
    ],
    "count": lambda api, model: api.count_tokens(model=model, messages=TURNS).input_tokens,
    "count with thinking": lambda api, model: (
        api.count_tokens(model=model, messages=TURNS, thinking=THINKING, **EXTRAS).input_tokens
    ),
}


def compare(cloud: Cloud, platform: Platform, relay: anthropic.Anthropic, call: str, ours: str, theirs: str) -> None:
    # The SDK sends the routing prefix here too, and recorded traffic shows Bedrock refusing that.
    theirs = theirs.removeprefix("us.") if call.startswith("count") else theirs
    cloud.seen.clear()
    expected, got = CALLS[call](platform.sdk.messages, theirs), CALLS[call](relay.messages, ours)
    by_sdk, by_relay = cloud.seen
    assert by_relay.meaning() == by_sdk.meaning(), f"sent {by_relay.meaning()}, and the SDK {by_sdk.meaning()}"
    assert got == expected, f"returned {got}, and the SDK {expected}"
    if platform.service:
        signature = by_relay.signature_by_sdk(cloud.url, platform.service)
        assert by_relay.headers["authorization"] == signature, f"the SDK signs it as {signature}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary")
    binary, cloud, passed = parser.parse_args().binary, Cloud(), []
    for platform in platforms(cloud.url):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.toml").write_text(platform.upstream)
            command = f"env HOME={{dir}} {binary} serve --config {{dir}}/config.toml"
            with Server(f"{command} --port {{port}} --api-key test-key", Path(folder)) as server:
                relay = anthropic.Anthropic(base_url=server.url, api_key="test-key", max_retries=0)
                for call in CALLS:
                    for ours, theirs in platform.models:
                        try:
                            compare(cloud, platform, relay, call, ours, theirs)
                            passed.append(True)
                        except (AssertionError, anthropic.APIError) as error:
                            print(f"FAIL {platform.name}, {call}, {ours}: {error}")
                            passed.append(False)
    print(f"hosted: {sum(passed)}/{len(passed)}")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
