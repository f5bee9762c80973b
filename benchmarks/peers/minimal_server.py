"""The least that an API process and a runner, both in Python, must do to classify one picture.

It shows what our design could reach, and is no product: it has no keys, limits, deadlines or
metrics, and trusts every request.

python -m benchmarks.peers.minimal_server PORT API_PROCESSES DATA_DIR BUILD_ID
"""

import asyncio
import ctypes
import gc
import mmap
import os
import select
import socket
import sys
import time
from array import array
from collections import defaultdict, deque

import httptools
import msgspec
import uvicorn
import uvloop
from cuda.bindings import driver
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from benchmarks.raw_lanes import open_lanes

# Each API process has its own slots of shared memory. One holds a request's body and its result.
SLOTS, SLOT_BYTES = 128, 640 * 1024
RESULT_OFFSET, RESULT_BYTES = 632 * 1024, 4000
MOST_ROWS = 64
# As in the product, a process polls for this long before it sleeps.
AWAKE_SECONDS = 0.002
LONE_REPLIES_BEFORE_POLLING = 20
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3

OUTPUT = {"name": "logits", "datatype": "FP32", "shape": [1, 1000]}
REPLY_HEAD = msgspec.json.encode(
    {"model_name": "m", "outputs": [OUTPUT | {"parameters": {"binary_data_size": RESULT_BYTES}}]}
)
REPLY_HEADERS = [
    (b"inference-header-content-length", b"%d" % len(REPLY_HEAD)),
    (b"content-length", b"%d" % (len(REPLY_HEAD) + RESULT_BYTES)),
]


class Tensor(msgspec.Struct):
    name: str
    shape: tuple[int, ...]
    datatype: str


class RequestHead(msgspec.Struct):
    inputs: list[Tensor]


class Lane:
    def __init__(self, raw, shared_address):
        self._raw, self._shared_address = raw, shared_address
        self._stream = driver.CUstream(raw.stream)
        self._graphs = {rows: driver.CUgraphExec(graph) for rows, graph in raw.graphs.items()}
        # For each number of waiting requests, the largest batch that they fill.
        self._batch_rows = [
            max((rows for rows in raw.graphs if rows <= count), default=0)
            for count in range(MOST_ROWS + 1)
        ]
        results = (ctypes.c_char * (MOST_ROWS * RESULT_BYTES)).from_address(raw.output_host)
        self.results = memoryview(results).cast("B")
        # The offsets of its requests' tensors in shared memory.
        self.batch = []

    def start(self, waiting):
        raw, stream, size = self._raw, self._stream, self._raw.input_row_bytes
        rows = self._batch_rows[min(len(waiting), MOST_ROWS)]
        self.batch = [waiting.popleft() for _ in range(rows)]
        for row, offset in enumerate(self.batch):
            place = raw.input_device + row * size
            driver.cuMemcpyHtoDAsync(place, self._shared_address + offset, size, stream)
        driver.cuGraphLaunch(self._graphs[rows], stream)
        driver.cuMemcpyDtoHAsync(raw.output_host, raw.output_device, rows * RESULT_BYTES, stream)

    def is_done(self):
        return not driver.cuStreamQuery(self._stream)[0]


def run_engine(shared, links, data_dir, build_id):
    """Reads offsets from the API processes, and sends back the slots that have their results."""
    address = ctypes.addressof(ctypes.c_char.from_buffer(shared))
    free = [Lane(raw, address) for raw in open_lanes(data_dir, build_id, 2)]
    assert not driver.cuMemHostRegister(address, len(shared), 0)[0]
    poller, by_descriptor = select.epoll(), {link.fileno(): link for link in links}
    for link in links:
        poller.register(link, select.EPOLLIN)
        link.send(b"ready")
    waiting, running, awake_until = deque(), [], 0.0
    gc.freeze()
    while True:
        for descriptor, _ in poller.poll(0 if running or time.monotonic() < awake_until else -1):
            if not (offsets := by_descriptor[descriptor].recv(65536)):
                os._exit(0)
            waiting.extend(array("Q", offsets))
        while waiting and free:
            running.append(lane := free.pop())
            lane.start(waiting)
        for lane in [lane for lane in running if lane.is_done()]:
            send_results(lane, shared, links)
            running.remove(lane)
            free.append(lane)
            awake_until = time.monotonic() + AWAKE_SECONDS


def send_results(lane, shared, links):
    slots_by_process = defaultdict(list)
    for row, offset in enumerate(lane.batch):
        slot = offset // SLOT_BYTES
        place, source = slot * SLOT_BYTES + RESULT_OFFSET, row * RESULT_BYTES
        shared[place : place + RESULT_BYTES] = lane.results[source : source + RESULT_BYTES]
        slots_by_process[slot // SLOTS].append(slot)
    for process, slots in slots_by_process.items():
        links[process].send(array("Q", slots))


class InPlaceProtocol(asyncio.BufferedProtocol):
    """Wraps uvicorn's protocol, and reads the rest of a body straight into shared memory."""

    _start = memoryview(bytearray(16384))

    def __init__(self, **arguments):
        self._inner = inner = HttpToolsProtocol(**arguments | {"app_state": {"fill": self.fill}})
        self.connection_made, self.connection_lost = inner.connection_made, inner.connection_lost
        self.pause_writing, self.resume_writing = inner.pause_writing, inner.resume_writing
        self._room = self._filled = None

    def get_buffer(self, _size):
        return self._room or self._start

    def buffer_updated(self, size):
        inner = self._inner
        if self._room:
            self._room = self._room[size:]
            if not self._room:
                inner.parser = httptools.HttpRequestParser(inner)
                self._filled.set_result(None)
            return
        inner.data_received(self._start[:size])
        if inner.cycle and inner.cycle.more_body:
            inner.flow.pause_reading()  # Until the application has room for the body.

    async def fill(self, room):
        cycle = self._inner.cycle
        room[: len(cycle.body)] = cycle.body
        if cycle.more_body:
            cycle.more_body = False
            self._room, self._filled = room[len(cycle.body) :], self._inner.loop.create_future()
            self._inner.flow.resume_reading()
            await self._filled


class Application:
    def __init__(self, index, shared, link, loop):
        self._shared, self._link, self._loop = shared, link, loop
        self._free_slots = list(range(index * SLOTS, (index + 1) * SLOTS))
        self._replies = {}
        self._read_head = msgspec.json.Decoder(RequestHead).decode
        self._awake_until, self._lone_replies = 0.0, 0
        loop.add_reader(link, self._take_results)

    async def __call__(self, scope, _receive, send):
        is_inference = scope["method"] == "POST"
        body = await self._infer(scope) if is_inference else b""
        headers = REPLY_HEADERS if is_inference else []
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _infer(self, scope):
        headers, slot = dict(scope["headers"]), self._free_slots.pop()
        start = slot * SLOT_BYTES
        await scope["state"]["fill"](self._shared[start : start + int(headers[b"content-length"])])
        tensor = start + int(headers[b"inference-header-content-length"])
        assert self._read_head(self._shared[start:tensor]).inputs[0].shape[0] == 1
        self._link.send(array("Q", [tensor]))
        if self._lone_replies > LONE_REPLIES_BEFORE_POLLING and not self._replies:
            if not self._awake_until:
                self._loop.call_soon(self._stay_awake)
            self._awake_until = time.monotonic() + AWAKE_SECONDS
        self._replies[slot] = reply = self._loop.create_future()
        return await reply

    def _take_results(self):
        self._lone_replies = self._lone_replies + 1 if len(self._replies) == 1 else 0
        for slot in array("Q", self._link.recv(65536)):
            place = slot * SLOT_BYTES + RESULT_OFFSET
            result = self._shared[place : place + RESULT_BYTES]
            self._replies.pop(slot).set_result(REPLY_HEAD + result)
            self._free_slots.append(slot)

    def _stay_awake(self):
        if time.monotonic() < self._awake_until:
            self._loop.call_soon(self._stay_awake)
        else:
            self._awake_until = 0.0


def run_api(index, shared, link, port):
    link.recv(16)  # The engine is ready.
    libc = ctypes.CDLL(None)  # Freed memory is kept, as in the product.
    libc.mallopt(M_MMAP_THRESHOLD, 32 * 2**20)
    libc.mallopt(M_TRIM_THRESHOLD, 256 * 2**20)
    loop = uvloop.new_event_loop()
    config = uvicorn.Config(
        Application(index, shared, link, loop),
        http=InPlaceProtocol,
        lifespan="off",
        access_log=False,
        log_level="error",
        proxy_headers=False,
        server_header=False,
    )
    listener = socket.create_server(("127.0.0.1", port), reuse_port=True, backlog=1024)
    gc.freeze()
    loop.run_until_complete(uvicorn.Server(config).serve([listener]))


def main(port, processes, data_dir, build_id):
    shared = memoryview(mmap.mmap(-1, int(processes) * SLOTS * SLOT_BYTES))
    pairs = [socket.socketpair() for _ in range(int(processes))]
    for index, (_, link) in enumerate(pairs):
        if os.fork() == 0:
            run_api(index, shared, link, int(port))
            os._exit(0)
    run_engine(shared, [link for link, _ in pairs], data_dir, build_id)


if __name__ == "__main__":
    main(*sys.argv[1:])
