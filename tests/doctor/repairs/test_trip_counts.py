"""Loops that stop on a counter."""

import pytest

from tests.doctor.repairs.graphs import repair, repaired_by, write

LOOP = """(float[s,n,4] x) => (float[n,4] last, float[k,n,4] y)
    <int64 endless = {{9223372036854775807}}, int32 zero = {{0}}, int32 one = {{1}},
    int32 two = {{2}}, int32 four = {{4}}, int64 three = {{3}}, float half = {{0.5}}> {{
    sizes = Shape(x) steps = Gather(sizes, zero) length = Cast<to = 6>(steps)
    begin = Less(zero, length) first = Gather(x, zero)
    count, most, last, y = Loop({limit}, begin, zero, length, first) <body = b (
        int64 i, bool go, int32 t, int32 end, float[n,4] h)
      => (bool on, int32 next, int32 same, float[n,4] state, float[n,4] out) {{
        row = Gather(x, t) sum = Add(row, h) state = Tanh(sum) out = Sin(sum)
        same = Identity(end) next = Add(t, {stride}) {condition} }}> }}"""
CONDITIONS = {
    "constant": "on = Less(next, four)",
    "length_from_outside": "on = Less(next, length)",
    "length_carried_along": "on = Greater(same, next)",
    "length_found_inside": """z = Shape(x) l = Gather(z, zero) wide = Cast<to = 7>(next)
        c = Less(wide, l) on = Cast<to = 9>(c)""",
    "tf2onnx": """a = Cast<to = 1>(next) l = Cast<to = 1>(end) p = Less(a, l)
        q = Less(next, four) both = And(p, q) on = Identity(both)""",
    "before_the_increment": "on = LessOrEqual(t, one)",
    "negated": "done = GreaterOrEqual(next, length) more = Not(done) on = And(go, more)",
}


def loop(folder, condition, limit="endless", stride="one"):
    return write(folder, LOOP.format(condition=condition, limit=limit, stride=stride))


@pytest.mark.parametrize("name", CONDITIONS)
def test_the_steps_are_counted(tmp_path, name):
    assert repaired_by(loop(tmp_path, CONDITIONS[name])) == ["loop_counted"]


@pytest.mark.parametrize("condition", ["on = Less(next, length)", "on = Less(i, three)"])
def test_no_limit_at_all(tmp_path, condition):
    assert repaired_by(loop(tmp_path, condition, limit='""')) == ["loop_counted"]


def test_a_stride_that_does_not_divide_the_length(tmp_path):
    condition = "odd = Sub(end, one) on = Less(next, odd)"
    assert repaired_by(loop(tmp_path, condition, stride="two")) == ["loop_counted"]


@pytest.mark.parametrize("condition", ["Greater(next, zero)", "LessOrEqual(zero, t)"])
def test_a_counter_that_falls(tmp_path, condition):
    text = LOOP.format(condition=f"on = {condition}", limit="endless", stride="two")
    text = text.replace("begin, zero,", "begin, length,").replace("Gather(x, t)", "Cos(h)")
    assert repaired_by(write(tmp_path, text.replace("Add(t,", "Sub(t,"))) == ["loop_counted"]


def test_a_loop_that_may_stop_on_its_data_keeps_its_failure(tmp_path):
    condition = """m = ReduceMax<keepdims = 0>(state) p = Less(m, half) q = Less(next, four)
        on = And(p, q)"""
    result = repair(loop(tmp_path, condition))
    assert (result.failure.problems[0].op, result.findings) == ("Loop", [])


def test_a_counted_loop_whose_state_grows_is_unrolled(tmp_path):
    text = """(float[2,1] x) => (float[2,k] y) <bool yes = {1}, int64 zero = {0}, int64 one = {1},
        int64 three = {3}> {
        count, y = Loop("", yes, zero, x) <body = b (int64 i, bool go, int64 t, float[2,j] all)
          => (bool on, int64 next, float[2,l] more) {
            next = Add(t, one) on = Less(next, three) more = Concat<axis = 1>(all, x) }> }"""
    assert repaired_by(write(tmp_path, text))[-1] == "loop_unrolled"
