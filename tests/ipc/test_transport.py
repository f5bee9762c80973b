"""Shared memory and framing."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from enginesmith.ipc.shared_memory import MIN_SHARED_BYTES, Arena
from enginesmith.system.frames import FrameReader, append_frame
from enginesmith.system.processes import memory_file

SIZE = 2**20


def open_arena():
    with open(memory_file("test"), "w+b") as memory:
        memory.truncate(2 * SIZE)
        return Arena(memory.fileno(), SIZE, SIZE)


@given(
    st.lists(st.tuples(st.integers(MIN_SHARED_BYTES, SIZE // 3), st.integers(0, 5)), max_size=40)
)
def test_blocks_never_overlap_and_all_return(steps):
    arena, held = open_arena(), []
    for mark, (size, dropped) in enumerate(steps):
        held.append((mark, arena.allocate(size)[1:]))  # A view alone keeps its block.
        held[-1][1].fill(mark)
        del held[dropped : dropped + 1]
        assert all((block == number).all() for number, block in held)
    held.clear()
    assert arena.share(arena.allocate(SIZE))[0] == SIZE


def test_a_tensor_that_does_not_fit_travels_in_its_message():
    array = np.arange(SIZE, dtype=np.float32)
    assert open_arena().share(array) == (array.tobytes(), None)


@given(st.lists(st.binary(max_size=50)), st.integers(1, 30))
def test_frames_survive_any_cutting(messages, step):
    stream, reader = bytearray(), FrameReader(bytes)
    for message in messages:
        append_frame(stream, message)
    pieces = (bytes(stream[start : start + step]) for start in range(0, len(stream), step))
    assert [message for piece in pieces for message in reader.feed(piece)] == messages
