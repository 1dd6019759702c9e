"""Makes five files and five batches with the Python SDK, pages through them two at a time, and deletes them.

Prints the ids as they were made and as they were listed, and the type of each result, as JSON.
"""

import json
import time

from anthropic import Anthropic

client = Anthropic(max_retries=0)
batches = client.messages.batches
files = [client.files.upload(file=(f"{n}.txt", b"The harbour opens at six.", "text/plain")).id for n in range(5)]


def start(file: str) -> str:
    return batches.create(
        requests=[
            {
                "custom_id": "only",
                "params": {
                    "model": "claude-sonnet-5",
                    "max_tokens": 2,
                    "messages": [
                        {"role": "user", "content": [{"type": "document", "source": {"type": "file", "file_id": file}}]}
                    ],
                },
            }
        ]
    ).id


made = [start(file) for file in files]
while any(batches.retrieve(batch).processing_status != "ended" for batch in made):
    time.sleep(0.1)
results = [line.result.type for batch in made for line in batches.results(batch)]
listed = [client.files.delete(file.id).id for file in client.files.list(limit=2)]
listed += [batches.delete(batch.id).message_batch_id for batch in batches.list(limit=2)]
print(json.dumps({"made": files[::-1] + made[::-1], "listed": listed, "results": results}))
