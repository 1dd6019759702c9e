"""Asks the question in argv with the Python SDK, whole and then streamed. Prints the answers as a JSON list."""

import json
import sys

from anthropic import Anthropic
from anthropic.types import MessageParam

client = Anthropic(max_retries=0)
messages: list[MessageParam] = [{"role": "user", "content": sys.argv[1]}]

whole = client.messages.create(model="claude-sonnet-5", max_tokens=100, messages=messages)
with client.messages.stream(model="claude-sonnet-5", max_tokens=100, messages=messages) as stream:
    streamed = "".join(stream.text_stream)
    assert stream.get_final_message().usage.output_tokens > 0
print(json.dumps(["".join(block.text for block in whole.content if block.type == "text"), streamed]))
