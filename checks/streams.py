"""How a gateway in front of an OpenAI-compatible upstream bears many streams, and a reader who stalls (Linux).

    ./py streams.py 'COMMAND' [--streams N]

The COMMAND names {port}, {dir} and {upstream} (a base URL that ends in /v1), and serves the model `bench`.
"""

import argparse
import asyncio
import json
import resource
import tempfile
from contextlib import suppress
from pathlib import Path

from gateway import chunk
from server import Server

TOKEN, LAST = (f"data: {json.dumps(c)}\n\n".encode() for c in (chunk({"content": " word"}), chunk({}, "stop")))
FLOOD_BYTES = 1 << 30
MAX_STALLED_MIB = 16


class Upstream:
    """Sends a token, and the rest of the reply once `release` is set; or floods, if the prompt says so."""

    def __init__(self) -> None:
        self.release, self.hung_up, self.flooded = asyncio.Event(), asyncio.Event(), 0

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            kind = "application/json" if head.startswith(b"get") else "text/event-stream"
            writer.write(f"HTTP/1.1 200 OK\r\ncontent-type: {kind}\r\nconnection: close\r\n\r\n".encode())
            if head.startswith(b"get"):
                writer.write(b'{"data": [{"id": "bench"}]}')
            elif b"flood" in await reader.readexactly(int(head.split(b"content-length:")[1].split()[0])):
                await self.flood(writer)
            else:
                writer.write(TOKEN)
                await self.release.wait()
                writer.write(TOKEN + LAST + b"data: [DONE]\n\n")
        writer.close()

    async def flood(self, writer: asyncio.StreamWriter) -> None:
        try:
            while self.flooded < FLOOD_BYTES:
                writer.write(TOKEN * 500)
                await writer.drain()
                self.flooded += len(TOKEN) * 500
                await asyncio.sleep(0)
        except ConnectionError:
            self.hung_up.set()


async def begin(server: Server, prompt: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """A stream, read up to its first token."""
    host = server.url.removeprefix("http://")
    reader, writer = await asyncio.open_connection(*host.split(":"))
    body = json.dumps(
        {"model": "bench", "max_tokens": 100, "stream": True, "messages": [{"role": "user", "content": prompt}]}
    )
    head = f"POST /v1/messages HTTP/1.1\r\nhost: {host}\r\nx-api-key: test-key\r\nanthropic-version: 2023-06-01"
    writer.write(f"{head}\r\ncontent-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
    status = await reader.readline()
    assert b" 200 " in status, (status, await reader.read(1000))
    await reader.readuntil(b" word")
    return reader, writer


def resident_mib(server: Server) -> int:
    return int(Path(f"/proc/{server.process.pid}/status").read_text().split("VmRSS:")[1].split()[0]) // 1024


async def stalled_reader(server: Server, upstream: Upstream) -> str:
    before, flooded = resident_mib(server), -1
    _, writer = await begin(server, "flood")
    while flooded != upstream.flooded:
        flooded = upstream.flooded
        await asyncio.sleep(2)
    grown = resident_mib(server) - before
    assert flooded < FLOOD_BYTES and not upstream.hung_up.is_set(), "the upstream was never held back"
    assert grown <= MAX_STALLED_MIB, f"memory grew by {grown} MiB"
    writer.close()
    await asyncio.wait_for(upstream.hung_up.wait(), 5)
    return f"the upstream was held back after {flooded >> 20} MiB, and memory grew by {grown} MiB"


async def open_streams(server: Server, upstream: Upstream, count: int) -> str:
    before, streams = resident_mib(server), list[tuple[asyncio.StreamReader, asyncio.StreamWriter]]()
    while len(streams) < count:
        streams += await asyncio.gather(*(begin(server, "Hi") for _ in range(min(50, count - len(streams)))))
    held = resident_mib(server)
    upstream.release.set()
    for reader, writer in streams:
        assert b" word" in await reader.readuntil(b"event: message_stop")
        writer.close()
    return f"{count} were open at once and all ended well, in {held} MiB against {before} at rest"


async def run(command: str, count: int) -> None:
    upstream = Upstream()
    listener = await asyncio.start_server(upstream.serve, "127.0.0.1", 0)
    command = command.replace("{upstream}", f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/v1")
    with tempfile.TemporaryDirectory() as folder:
        # The server asks the upstream for its models as it starts, so this loop must keep running.
        server = await asyncio.to_thread(Server(command, Path(folder)).__enter__)
        try:
            # Only now, so that the server has to raise its own limit.
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
            print(f"stalled reader: {await asyncio.wait_for(stalled_reader(server, upstream), 120)}")
            print(f"open streams: {await asyncio.wait_for(open_streams(server, upstream, count), 120)}")
        finally:
            server.__exit__()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command")
    parser.add_argument("--streams", type=int, default=2000)
    args = parser.parse_args()
    asyncio.run(run(args.command, args.streams))


if __name__ == "__main__":
    main()
