"""An array that a pipeline keeps shows no other request's data, and cannot use up shared memory."""

import asyncio
import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import enginesmith
from enginesmith.api.inference.lending import Lender, LendingBudget
from enginesmith.ipc.pipeline_messages import Inline, Shared
from enginesmith.ipc.shared_memory import Arena
from enginesmith.pipeline.loans import Loans
from enginesmith.system.processes import memory_file
from tests.support.pipelines import ADMIN, run_code, values

MIB = 2**20


@pytest.fixture
def ask(server):
    """Has the code run on a large `x` that is filled with one number."""
    with enginesmith.Client(server.url, ADMIN, trust_env=False) as client:

        def ask(code, number, rows=1):
            x = np.full((rows, 65536), number, np.float32)
            return client.infer("returning", {"code": code, "x": x})

        yield ask


@pytest.mark.parametrize("first", ["inputs['x']", "inputs['x'].copy()"], ids=["lent", "own"])
@pytest.mark.parametrize(
    ("use", "factor"),
    [
        ("{'y': scratch}", 1),
        ("await models['double'](x=scratch)", 2),
        ("(await asyncio.gather(models['double'](x=scratch)))[0]", 2),
    ],
    ids=["returned", "awaited", "gathered"],
)
def test_requests_may_reuse_one_array(ask, first, use, factor):
    ask(f"notes['scratch'], notes['all'] = {first}, asyncio.Barrier(4); return {{'n': 0}}", 0)
    code = f"""
    await notes["all"].wait()
    scratch = notes["scratch"]
    scratch[:] = inputs["x"]
    return {use}
    """
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda number: ask(code, number)["y"], range(4)))
    assert [np.unique(y).tolist() for y in answers] == [[factor * n] for n in range(4)]


def test_a_result_stays_as_it_was_returned(ask):
    code = """
    asyncio.get_running_loop().call_soon(inputs["x"].fill, -1)
    return {"y": inputs["x"]}
    """
    assert (ask(code, 7, rows=16)["y"] == 7).all()


def test_arrays_outlive_their_request_and_its_cancelled_calls(server, ask):
    code = """
    notes["kept"] = inputs["x"], (await models["double"](x=inputs["x"]))["y"]
    calls = [asyncio.ensure_future(models["double"](x=inputs["x"] + n)) for n in range(8)]
    await asyncio.sleep(0)
    calls[0].cancel()
    notes["late"] = asyncio.gather(*calls, return_exceptions=True)
    return {"n": 0}
    """
    ask(code, 3)
    for number in range(8):
        assert (ask("return await models['double'](**inputs)", number)["y"] == 2 * number).all()
    code = "await notes.pop('late'); return {'seen': [np.unique(a) for a in notes.pop('kept')]}"
    assert values(run_code(server, code))["seen"] == [[3], [6]]


def test_a_forked_process_cannot_read_a_later_request(ask):
    code = """
    go, notes["go"] = os.pipe()
    notes["seen"], seen = os.pipe()
    if not os.fork():
        os.read(go, 1)
        os.write(seen, str(inputs["x"].max()).encode())
        os._exit(0)
    os.close(seen)
    return {"n": 0}
    """
    ask(code, 1)
    for _ in range(4):
        ask('return await models["double"](**inputs)', 2)
    code = "os.write(notes['go'], b'!'); return {'seen': os.read(notes['seen'], 9).decode()}"
    assert ask(code, 2)["seen"].item() in ("", "1.0")


def test_numpy_strings_may_name_a_model_and_an_input(server):
    code = "return await models[np.str_('double')](**{np.str_('x'): [[1]]})"
    assert values(run_code(server, code, options={"timeout_ms": 20_000})) == {"y": [[2]]}


def test_only_the_first_of_like_calls_waits_for_shared_memory(monkeypatch):
    with open(memory_file("arena"), "wb") as file:
        file.truncate(8 * MIB)
        arena, memory = Arena(file.fileno(), 0, 8 * MIB), mmap.mmap(file.fileno(), 0)
    lender, waits = Lender(arena, budget := LendingBudget(8 * MIB)), []

    def borrow(size, is_spare):
        waits.append(not is_spare)
        (block := asyncio.Future()).set_result(loans.take(lender.lend_block(size, is_spare)))
        return block

    async def call(number):
        parcel = loans.pack({"x": np.full(MIB // 4, number, np.uint8)})
        assert (lender.unpack(await loans.place(parcel))["x"] == number).all()
        for _ in range(2):
            await asyncio.sleep(0)

    async def call_and_rest():
        monkeypatch.setattr(asyncio.get_running_loop(), "time", lambda: now[0])
        for number in range(20):
            await call(number)
        now[0] += 60
        for _ in range(2):
            await asyncio.sleep(0)

    loans, now = Loans(np.frombuffer(memory, np.uint8), borrow, lender.release), [0]
    asyncio.run(call_and_rest())
    assert sum(waits) == 1
    assert budget.has_room(6 * MIB)


def test_a_loan_counts_as_the_whole_block_that_it_keeps():
    with open(memory_file("arena"), "wb") as file:
        file.truncate(8 * MIB)
        arena = Arena(file.fileno(), 0, 8 * MIB)
    lender = Lender(arena, budget := LendingBudget(8 * MIB))

    def lend_two_parts_of_a_body():
        body = np.frombuffer(memoryview(arena.allocate(2 * MIB)), np.uint8)
        return list(lender.pack({"a": body[:65536], "b": body[-65536:]}).values())

    lent = [one for _ in range(4) for one in lend_two_parts_of_a_body()]
    assert [type(one) for one in lent] == [Shared] * 6 + [Inline] * 2
    lender.release(lent[0].loan)
    assert not budget.has_room(1)
    lender.release_all()
    assert budget.has_room(6 * MIB)
    assert arena.reserve(8 * MIB)
