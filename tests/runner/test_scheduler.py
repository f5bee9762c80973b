"""Lanes, warm shapes and failed batches, on a fake CUDA."""

import time
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from enginesmith.backends.interface import CONTEXT_BYTES
from enginesmith.ipc.journal import IDLE, SEVERAL
from enginesmith.runner import stacking
from enginesmith.runner.shape_use import HALF_LIFE, RUNS_BEFORE_WARMING
from enginesmith.verification.cases import Case, write_cases
from enginesmith.verification.comparison import Comparer, Rule
from enginesmith.verification.lanes import LaneMismatch
from tests.runner.fake_cuda import HUGE, POISON
from tests.runner.stand_in import Runner, StandInEngine, signature

pytestmark = pytest.mark.usefixtures("fake_graphs")

ONE_WIDTH = signature(widths=(4, 4, 4))
MIB = 2**20


@pytest.fixture
def direct_copies(monkeypatch):
    """Lanes write even the smallest outputs to shared memory by a copy on their stream."""
    monkeypatch.setattr("enginesmith.backends.tensorrt.lane.DIRECT_OUTPUT_BYTES", 1)


def stored_answers(folder):
    x, path = np.arange(12, dtype=np.float32).reshape(3, 4), folder / "reference"
    case = Case({"x": x}, {"y": 2 * x})
    write_cases(path, [case], Comparer({"y": Rule()}, 0.01, [case.outputs]))
    return path


def test_with_a_free_size_few_shapes_are_warm_before_traffic_shows_more():
    assert Runner(StandInEngine()).warm_shapes() == [(1, 4), (8, 4), (32, 4)]


def test_every_lane_is_warm_at_each_batch_size():
    runner = Runner(StandInEngine(), ONE_WIDTH)
    assert runner.warm_shapes() == [(rows, 4) for rows in (1, 2, 4, 8, 12, 16, 24, 32)]
    assert [set(lane.run_shapes) for lane in runner.engine.lanes] == [set(runner.warm.seconds)] * 2


def test_the_warm_up_times_each_batch_size():
    timings = Runner(StandInEngine(), ONE_WIDTH, room=3).warm.timings()
    assert [(one.batch_size, one.shapes) for one in timings] == [
        (rows, {"x": (rows, 4)}) for rows in (1, 8, 32)
    ]
    for one in timings:
        assert one.rows_per_second * one.latency_ms / 1000 == pytest.approx(one.batch_size, 0.01)


def test_a_small_ladder_keeps_the_largest_batch_and_the_single_row():
    assert Runner(StandInEngine(), ONE_WIDTH, room=3).warm_shapes() == [(1, 4), (8, 4), (32, 4)]


def test_the_ladder_goes_by_what_contexts_really_take():
    large = Runner(StandInEngine(context_bytes=4 * CONTEXT_BYTES), ONE_WIDTH, room=8)
    assert (len(large.warm_shapes()), large.warm.has_room_for_more()) == (2, False)
    small = Runner(StandInEngine(context_bytes=CONTEXT_BYTES // 2), ONE_WIDTH, room=3)
    assert small.warm.has_room_for_more()


def test_a_lanes_buffers_are_no_part_of_a_shapes_cost():
    engine = StandInEngine(buffer_bytes=7 * CONTEXT_BYTES, context_bytes=CONTEXT_BYTES)
    assert len(Runner(engine, ONE_WIDTH, room=8).warm_shapes()) == 8


@pytest.mark.parametrize(
    ("buffer_mib", "context_mib", "capacity_mib"),
    [(100, 0, 101 + 100 / 2), (0, 10, 125)],
    ids=["its buffers", "its contexts"],
)
def test_a_second_lane_that_does_not_fit_costs_only_speed(
    tmp_path, buffer_mib, context_mib, capacity_mib
):
    sizes = {"buffer_bytes": buffer_mib * MIB, "context_bytes": context_mib * MIB}
    engine = StandInEngine(**sizes, capacity=capacity_mib * MIB)
    runner = Runner(engine, ONE_WIDTH, reference=stored_answers(tmp_path))
    assert (len(runner.warm.lanes), len(runner.warm_shapes())) == (1, 8)
    assert engine.cuda.used() // MIB == buffer_mib + 8 * context_mib
    assert runner.values(*(runner.send(n) for n in range(40))) == list(range(0, 80, 2))
    assert engine.runs == [("lane", (32, 4)), ("lane", (8, 4))]


def test_a_gpu_with_room_for_few_contexts_warms_the_largest_batch_first(tmp_path):
    engine = StandInEngine(context_bytes=10 * MIB, capacity=35 * MIB)
    runner = Runner(engine, ONE_WIDTH, reference=stored_answers(tmp_path))
    assert runner.warm_shapes() == [(1, 4), (8, 4), (32, 4)]
    assert runner.ask(3, rows=5) == 6


def test_on_rtx_a_lane_has_one_context_and_a_shape_that_joins_later_gets_its_own():
    runner = Runner(engine := StandInEngine(shares_contexts=True))
    assert (len(runner.warm_shapes()), len(engine.cuda.contexts)) == (3, 2)
    engine.native.keeps_shape_in_context = True
    assert [runner.ask(1, width=5) for _ in range(RUNS_BEFORE_WARMING + 1)] == [2] * 4
    assert engine.runs[-1] == ("lane", (1, 5))
    assert runner.ask(1) == 2  # The shared context's last shape.


def test_graphs_that_cannot_share_a_context_get_one_each(caplog):
    engine = StandInEngine(shares_contexts=True)
    engine.native.keeps_shape_in_context = True
    runner = Runner(engine, ONE_WIDTH)
    assert "a context of its own" in caplog.text
    assert [runner.ask(1, rows=rows) for rows in (1, 3, 12, 32)] == [2] * 4
    assert len(engine.cuda.contexts) == 2 * len(runner.warm_shapes()) == 16


def test_shapes_with_no_graph_share_no_context_and_stay_under_the_cap():
    runner = Runner(StandInEngine(shares_contexts=True, checks_inputs=True), ONE_WIDTH, room=3)
    for lane in runner.warm.lanes:
        assert len({warm.context for warm in lane.run_shapes.values()}) == len(lane.run_shapes) == 3


def test_only_the_first_lane_has_room_for_runs_that_fill_the_gpu():
    runner = Runner(engine := StandInEngine(row_bytes=30 * MIB), ONE_WIDTH)
    assert engine.cuda.used() // MIB == 30 * (32 + 8)
    assert runner.values(*(runner.send(n) for n in range(64))) == list(range(0, 128, 2))
    assert engine.runs[:2] == [("lane", (32, 4)), ("lane", (8, 4))]
    assert runner.values(*(runner.send(n, rows=20) for n in range(3))) == [0, 2, 4]
    assert {kind for kind, _ in engine.runs} == {"lane"}


def test_a_shape_that_only_the_first_lane_can_hold_still_joins_the_ladder():
    runner = Runner(StandInEngine(row_bytes=30 * MIB))
    assert [runner.ask(1, width=5, rows=16) for _ in range(RUNS_BEFORE_WARMING + 1)] == [2] * 4
    assert runner.engine.runs[-1] == ("lane", (16, 5))


def test_a_lane_starts_its_next_batch_before_its_last_is_answered():
    runner = Runner(engine := StandInEngine(), signature(rows=(1, 1, 1)))
    numbers = [runner.send(value) for value in range(4)]
    for _ in range(2):
        runner.scheduler.advance()
        for stream in engine.cuda.streams:
            engine.cuda.wait(stream)
    assert (len(engine.runs), runner.answers) == (4, {})
    assert runner.values(*numbers) == [0, 2, 4, 6]


def test_a_small_answer_takes_one_query_of_its_stream():
    runner = Runner(engine := StandInEngine(), ONE_WIDTH)
    number = runner.send(1, room=(0, 64))
    runner.scheduler.advance()
    for stream in engine.cuda.streams:
        engine.cuda.wait(stream)
    engine.cuda.queries = 0
    runner.scheduler.advance()
    assert (number in runner.answers, engine.cuda.queries) == (True, 1)


def test_a_shape_that_lacked_memory_becomes_warm_later():
    runner = Runner(engine := StandInEngine(context_bytes=MIB))
    for _ in range(RUNS_BEFORE_WARMING - 1):
        runner.ask(1, width=5)
    engine.cuda.capacity = engine.cuda.used() + MIB // 2
    assert [runner.ask(1, width=5) for _ in range(10)] == [2] * 10
    assert (1, 5) not in runner.warm_shapes()
    engine.cuda.capacity *= 2
    for _ in range(HALF_LIFE):
        runner.ask(1)
    assert runner.ask(1, width=5) == 2
    assert (1, 5) in runner.warm_shapes()


def test_a_shape_that_cannot_be_warmed_stays_off_the_ladder():
    runner = Runner(StandInEngine(unwarmable=[(12, 4)]), ONE_WIDTH)
    assert (12, 4) not in runner.warm_shapes()
    assert runner.values(*(runner.send(n) for n in range(11))) == list(range(0, 22, 2))
    assert runner.engine.runs[0] == ("lane", (16, 4))


@pytest.mark.parametrize(("requests", "rows"), [(1, 1), (3, 4), (11, 12), (13, 16), (32, 32)])
def test_a_batch_is_rounded_up_to_the_ladder(requests, rows):
    runner = Runner(StandInEngine(), ONE_WIDTH)
    numbers = [runner.send(n) for n in range(requests)]
    assert runner.values(*numbers) == [2 * n for n in range(requests)]
    assert runner.engine.runs == [("lane", (rows, 4))]
    assert {runner.answers[number].batch_size for number in numbers} == {requests}


def test_what_arrives_while_both_lanes_work_forms_the_next_batch():
    runner = Runner(engine := StandInEngine(), ONE_WIDTH)
    engine.cuda.is_held, numbers = True, []
    for value in range(6):
        numbers.append(runner.send(value))
        runner.scheduler.advance()
    assert runner.answers == {}
    engine.cuda.is_held = False
    assert runner.values(*numbers) == [0, 2, 4, 6, 8, 10]
    assert engine.runs == [("lane", (rows, 4)) for rows in (1, 1, 4)]


@pytest.mark.parametrize(
    ("row_seconds", "late", "batches"),
    [
        (1000, [{}] * 4, [8, 4]),
        (1000, [{}, {"rows": 7}, {}], [8, 8, 1]),
        (1000, [{}, {"priority": 0}, {}], [8, 2, 1]),
        (1000, [{}, {"width": 2}, {}], [8, 1, 1, 1]),
        (0, [{}] * 3, [8, 1, 2]),
    ],
    ids=["few", "as many", "one is urgent", "one has another shape", "rows cost no time"],
)
def test_a_small_batch_grows_while_a_larger_one_fills_the_gpu(row_seconds, late, batches):
    engine = StandInEngine(seconds=lambda shape: 1000 + row_seconds * shape[0])
    runner = Runner(engine, signature(widths=(2, 4, 4)) if {"width": 2} in late else ONE_WIDTH)
    engine.cuda.is_held, numbers = True, []
    for options in [{"rows": 8}, *late]:
        numbers.append(runner.send(1, **options))
        runner.scheduler.advance()
    engine.cuda.is_held = False
    assert set(runner.values(*numbers)) == {2}
    leading = [runner.answers[number] for number in numbers if runner.answers[number].leads]
    assert [answer.batch_size for answer in leading] == batches


def test_a_small_batch_starts_before_the_larger_one_is_due_to_end():
    runner = Runner(engine := StandInEngine(seconds=lambda shape: 1000 * shape[0]), ONE_WIDTH)
    engine.cuda.is_held = True
    for rows in (8, 1):
        runner.send(1, rows=rows)
        runner.scheduler.advance()
    (running,) = runner.scheduler._running
    running.started -= 7000
    runner.scheduler.advance()
    assert [batch.rows for batch in runner.scheduler._running] == [8, 1]


@pytest.mark.parametrize("width", [4, 5], ids=["on a lane", "off the ladder"])
@pytest.mark.parametrize(("value", "cause"), [(POISON, "inputs"), (HUGE, "memory")])
def test_only_the_request_at_fault_fails(width, value, cause):
    runner = Runner(StandInEngine(checks_inputs=True))
    before, bad, after = (runner.send(one, width) for one in (1, value, 3))
    assert runner.values(before, after) == [2, 6]
    assert runner.answers[bad].cause == cause


def test_a_shape_in_use_joins_the_ladder():
    runner = Runner(StandInEngine())
    for _ in range(RUNS_BEFORE_WARMING):
        assert (1, 5) not in runner.warm_shapes()
        assert runner.ask(1, width=5) == 2
    assert runner.ask(2, width=5) == 4
    assert runner.engine.runs[-1] == ("lane", (1, 5))


def test_a_full_ladder_follows_the_traffic():
    runner = Runner(StandInEngine(), signature(rows=(1, 1, 1)), room=2)
    for width, count in ((4, 30), (5, 4), (6, 4)):
        for _ in range(count):
            runner.ask(1, width)
    assert runner.warm_shapes() == [(1, 4), (1, 5)]
    assert [runner.ask(3, width=6) for _ in range(10)] == [6] * 10
    assert runner.warm_shapes() == [(1, 4), (1, 6)]
    assert [set(lane.run_shapes) for lane in runner.engine.lanes] == [set(runner.warm.seconds)] * 2
    assert runner.ask(4, width=5) == 8


@pytest.mark.parametrize("has_lanes", [True, False])
def test_a_compile_delays_no_size_that_was_seen_before(has_lanes):
    runner = Runner(engine := StandInEngine(has_lanes))
    for width in (4, 5):
        runner.ask(1, width)
    engine.may_compile.clear()
    new = runner.send(1, width=6)
    runner.scheduler.advance()
    seen = [runner.send(value, width) for width in (4, 5) for value in range(3)]
    assert runner.values(*seen) == [0, 2, 4] * 2
    assert new not in runner.answers
    engine.may_compile.set()
    assert runner.values(new) == [2]


def test_batches_grow_on_an_engine_with_no_lanes():
    runner = Runner(StandInEngine(has_lanes=False))
    runner.ask(1)
    for _ in range(2):
        numbers = [runner.send(value) for value in range(4)]
        runner.values(*numbers)
        runner.ask(1)
    assert [runner.answers[number].batch_size for number in numbers] == [4] * 4


@pytest.mark.parametrize("lane", [0, 1])
@pytest.mark.parametrize("has_reference", [True, False])
def test_a_lane_that_is_wrong_at_one_shape_does_not_go_live(tmp_path, lane, has_reference):
    path = stored_answers(tmp_path)
    reference, source = (path, "ONNX Runtime") if has_reference else (None, "a plain run")
    assert Runner(StandInEngine(), reference=reference).warm_shapes()
    with pytest.raises(LaneMismatch, match=rf"{source} at the shape \[12, 4\], output 'y'"):
        Runner(StandInEngine(wrong=[(lane, (12, 4))]), ONE_WIDTH, reference=reference)


@pytest.mark.parametrize("lane", [0, 1])
def test_a_shape_that_a_lane_gets_wrong_never_becomes_warm(lane):
    runner = Runner(StandInEngine(wrong=[(lane, (1, 5))]))
    assert [runner.ask(1, width=5) for _ in range(10)] == [2] * 10
    assert (1, 5) not in runner.warm_shapes()


requests = st.tuples(st.integers(0, 99) | st.just(POISON), st.integers(3, 7), st.integers(1, 9))


@settings(max_examples=40)
@given(
    st.lists(st.lists(requests, max_size=8), max_size=12),
    st.integers(0, 5),
    st.booleans(),
    st.booleans(),
)
def test_every_request_gets_its_own_answer_once(bursts, room, checks_inputs, shares_contexts):
    engine = StandInEngine(checks_inputs=checks_inputs, shares_contexts=shares_contexts)
    runner = Runner(engine, room=room)
    for burst in bursts:
        numbers = [runner.send(*request) for request in burst]
        runner.until(lambda: len(runner.answers) == runner.sent)
        for number, (value, width, rows) in zip(numbers, burst, strict=True):
            answer = runner.answers[number]
            if value == POISON and checks_inputs:
                assert answer.cause == "inputs"
            else:
                assert answer.data == [np.full((rows, width), 2 * value, np.float32).tobytes()]
        assert len(runner.warm.evictable()) <= room


def test_only_an_engine_with_no_other_work_goes_ahead_of_other_engines():
    def urgencies(*bursts):
        runner = Runner(engine := StandInEngine(), ONE_WIDTH)
        engine.cuda.is_held = True
        for requests in bursts:
            for value in range(requests):
                runner.send(value)
            runner.scheduler.advance()
        return [stream.is_urgent for stream in engine.cuda.streams if stream.work]

    assert urgencies(1, 1) == [True, False]
    assert urgencies(33) == [False, False]


@pytest.mark.parametrize("seconds", [20e-6, 20e-3], ids=["on an idle GPU", "on a busy one"])
def test_a_tiny_engine_keeps_one_context_and_still_reports_each_batch_size(seconds):
    tiny = Runner(StandInEngine(plan=b"", seconds=lambda shape: seconds), ONE_WIDTH)
    assert len(tiny.engine.cuda.contexts) == 1
    assert [tiny.ask(value) for value in range(6)] == [0, 2, 4, 6, 8, 10]
    assert (len(tiny.engine.lanes), tiny.warm_shapes()) == (1, [(32, 4)])
    assert set(tiny.engine.runs) == {("lane", (32, 4))}
    assert [timing.batch_size for timing in tiny.warm.timings()] == [1, 2, 4, 8, 12, 16, 24, 32]


def test_a_large_shape_after_tiny_ones_brings_the_second_lane():
    two = signature(widths=(4, 4, 4))
    two.profiles.append(replace(signature(widths=(8192,) * 3).profiles[0], name="wide"))
    runner = Runner(StandInEngine(plan=bytes(MIB // 2)), two)
    assert [set(lane.run_shapes) for lane in runner.engine.lanes] == [set(runner.warm.seconds)] * 2
    assert [shape for shape in runner.warm_shapes() if shape[1] == 4] == [(32, 4)]


@pytest.mark.parametrize(("requests", "runs"), [(17, [16, 1]), (23, [24]), (5, [8])])
def test_a_batch_just_over_a_warm_size_leaves_the_rest_for_the_next_run(requests, runs):
    runner = Runner(StandInEngine(seconds=lambda shape: 1e-3 + 1e-4 * shape[0]), ONE_WIDTH)
    numbers = [runner.send(n) for n in range(requests)]
    assert runner.values(*numbers) == [2 * n for n in range(requests)]
    assert runner.engine.runs == [("lane", (rows, 4)) for rows in runs]


def test_an_answer_waits_until_its_lane_has_written_its_outputs(direct_copies):
    runner = Runner(StandInEngine(), ONE_WIDTH)
    for value in range(1, 4):
        number = runner.send(value, room=(64, 128))
        runner.until(lambda number=number: number in runner.answers)
        assert runner.shared[64:80].view(np.float32).tolist() == [2 * value] * 4


def test_copies_can_be_finished_before_their_memory_goes_to_another_process(direct_copies):
    runner = Runner(StandInEngine(), ONE_WIDTH)
    for place in range(4):
        runner.send(5, room=(64 * place, 64 * place + 64))
    runner.until(runner.shared.any)
    written = runner.shared.view(np.float32)[:64:16]
    assert (written.all(), runner.scheduler.is_idle()) == (False, False)
    assert runner.scheduler.busy_seconds(time.monotonic() + 99) > 99
    assert runner.journal[-1] == SEVERAL
    runner.scheduler.finish_copies()
    assert written.tolist() == [10] * 4
    runner.until(runner.scheduler.is_idle)
    assert runner.journal[-1] == IDLE


def test_a_failure_is_not_sent_while_outputs_are_being_written(monkeypatch, direct_copies):
    def pack_and_fail(*arguments, pack=stacking.pack):
        pack(*arguments)
        pack(*arguments)
        raise MemoryError

    monkeypatch.setattr(stacking, "pack", pack_and_fail)
    runner = Runner(StandInEngine(), ONE_WIDTH)
    number = runner.send(1, room=(0, 64))
    runner.until(lambda: number in runner.answers)
    assert runner.answers[number].cause == "memory"
    assert runner.shared.any()
    assert not any(stream.work for stream in runner.engine.cuda.streams)


@pytest.mark.parametrize("width", [4, 8192], ids=["gathered on the host", "a copy for each"])
def test_a_lane_stacks_its_parts_in_order_and_returns_only_what_is_wanted(width):
    runner = Runner(StandInEngine(), signature(rows=(8, 8, 8), widths=(width,) * 3))
    lane, (run_shape,) = runner.warm.lanes[0], runner.warm.seconds
    x = np.arange(6 * width, dtype=np.float32).reshape(6, width)

    def finish():
        while not lane.done():
            pass

    lane.start(run_shape, [{"x": part} for part in np.split(x, [1, 4])])
    finish()
    np.testing.assert_array_equal(lane.outputs()["y"][:6], 2 * x)
    lane.copy(place := np.zeros_like(x[1:4]), lane.outputs()["y"][1:4])
    finish()
    np.testing.assert_array_equal(place, 2 * x[1:4])

    lane.start(run_shape, [{"x": x}], wanted=())
    finish()
    assert lane.outputs() == {}
