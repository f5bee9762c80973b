"""Reads each request and answers nothing: what the host's network and the client can carry.

http_alone.py PORT PROCESSES
"""

import asyncio
import os
import sys

import httptools
import uvloop


class Sink(asyncio.Protocol):
    def connection_made(self, transport):
        self._transport = transport
        self._parser = httptools.HttpRequestParser(self)

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_message_complete(self):
        self._transport.write(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")


async def serve(port):
    loop = asyncio.get_running_loop()
    server = await loop.create_server(Sink, "127.0.0.1", port, reuse_port=True, backlog=1024)
    await server.serve_forever()


if __name__ == "__main__":
    port, processes = map(int, sys.argv[1:])
    for _ in range(processes - 1):
        if os.fork() == 0:
            break
    uvloop.run(serve(port))
