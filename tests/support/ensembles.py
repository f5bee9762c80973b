"""Triton model repositories with ensembles, as files by their paths."""

import json

from tests.support.models import graph, scale

ODD = "x\"); import os  # 'é\\"


def tensor(name, dims, more=""):
    return f"{{ name: {_text(name)} data_type: TYPE_FP32 dims: {dims} {more} }}"


def config(inputs, outputs, batch=8, more=""):
    sides = f"input [{', '.join(inputs)}] output [{', '.join(outputs)}]"
    return f"max_batch_size: {batch} {sides} {more}".encode()


def step(model, inputs, outputs, version=-1):
    maps = [
        f"{side} {{ key: {_text(key)} value: {_text(value)} }}"
        for side, mapped in (("input_map", inputs), ("output_map", outputs))
        for key, value in mapped.items()
    ]
    return f"{{ model_name: {_text(model)} model_version: {version} {' '.join(maps)} }}"


def ensemble(name, inputs, outputs, steps, batch=8):
    more = f'platform: "ensemble" ensemble_scheduling {{ step [{", ".join(steps)}] }}'
    return {f"{name}/config.pbtxt": config(inputs, outputs, batch, more), f"{name}/1/.keep": b""}


def simple(name, steps, outputs=("OUT",), dims=(4,), batch=8):
    """Makes an ensemble from IN to `outputs`, which all have one shape."""
    made = [tensor(one, list(dims)) for one in outputs]
    return ensemble(name, [tensor("IN", list(dims))], made, steps, batch)


def unary(model, source, target, version=-1):
    return step(model, {"x": source}, {"y": target}, version)


def minus(left, right, target):
    return step("minus", {"left": left, "right": right}, {"y": target})


def _text(name):
    return json.dumps(name, ensure_ascii=False)


def _with_odd_names():
    model = scale(-1)
    model.graph.input[0].name = model.graph.node[0].input[0] = ODD
    model.graph.output[0].name = model.graph.node[0].output[0] = "class"
    return model


_X, _Y = tensor("x", [4]), tensor("y", [4])
MEMBERS = {
    "times/config.pbtxt": config([_X], [_Y], more="version_policy { all {} }"),
    "times/2/model.onnx": scale(2),
    "times/3/model.onnx": scale(3),
    "minus/config.pbtxt": config([tensor("left", [4]), tensor("right", [4])], [_Y]),
    "minus/1/model.onnx": graph(
        "g (float[N, 4] left, float[N, 4] right) => (float[N, 4] y) { y = Sub(left, right) }"
    ),
    "both.ways/config.pbtxt": config([_X], [_Y, tensor("z", [4])]),
    "both.ways/1/model.onnx": graph(
        "g (float[N, 4] x) => (float[N, 4] y, float[N, 4] z) { y = Sin(x) z = Cos(x) }"
    ),
    "odd/config.pbtxt": config([tensor(ODD, [4])], [tensor("class", [4])]),
    "odd/1/model.onnx": _with_odd_names(),
    "single/config.pbtxt": config([_X], [_Y], batch=0),
    "single/1/model.onnx": scale(5, "4"),
    "square/config.pbtxt": config(
        [tensor("x", [4], "reshape { shape: [2, 2] }")],
        [tensor("y", [4], "reshape { shape: [2, 2] }")],
    ),
    "square/1/model.onnx": graph(
        "g (float[N, 2, 2] x) => (float[N, 2, 2] y) { y = Transpose <perm = [0, 2, 1]> (x) }"
    ),
    "sum/config.pbtxt": config(
        [tensor("x", [-1], "reshape { shape: [1, -1] }")],
        [tensor("y", [1], "reshape { shape: [] }")],
    ),
    "sum/1/model.onnx": graph("""g (float[N, 1, L] x) => (float[N] y) <int64[2] axes = {1, 2}> {
        y = ReduceSum <keepdims = 0> (x, axes) }"""),
    "shift/config.pbtxt": config(
        [tensor("x", [-1, 4]), tensor("by", [4], "optional: true")], [tensor("y", [-1, 4])], 0
    ),
    "shift/1/model.onnx": graph("""g (float[N, 4] x, float[4] by) => (float[N, 4] y)
        <float[4] by = {1, 2, 3, 4}> { y = Add(x, by) }"""),
}
ENSEMBLES = {
    # Its steps are listed last first.
    **simple("chain", [unary("times", "A", "OUT"), unary("both.ways", "IN", "A")]),
    **simple("older", [unary("times", "IN", "OUT", version=2)]),
    **simple(
        "diamond",
        [unary("times", "IN", "A"), unary("square", "IN", "B"), minus("A", "B", "OUT")],
        outputs=("OUT", "A"),
    ),
    **simple(
        "uneven",
        [
            unary("square", "IN", "A"),
            step("both.ways", {"x": "IN"}, {"z": "B"}),
            unary("times", "B", "C"),
            minus("A", "C", "OUT"),
        ],
    ),
    **simple("nested", [unary("times", "IN", "A"), step("older", {"IN": "A"}, {"OUT": "OUT"})]),
    **simple("names", [step("odd", {ODD: "IN"}, {"class": ODD})], outputs=(ODD,)),
    **simple(
        "unbatched",
        [unary("times", "IN", "A"), unary("single", "A", "B"), unary("square", "B", "OUT")],
        batch=0,
    ),
    **ensemble("lengths", [tensor("IN", [-1])], [tensor("OUT", [1])], [unary("sum", "IN", "OUT")]),
    **ensemble(
        "optional",
        [tensor("IN", [-1, 4]), tensor("BY", [4], "optional: true")],
        [tensor("OUT", [-1, 4])],
        [step("shift", {"x": "IN", "by": "BY"}, {"y": "OUT"})],
        batch=0,
    ),
}
# Ensembles named "broken" that Triton does not load, by what is said of each.
BROKEN = {
    "no model of": [unary("absent", "IN", "OUT")],
    "needs version 7 of 'times'": [unary("times", "IN", "OUT", version=7)],
    "reads 'B', which no input": [unary("times", "B", "OUT")],
    "wait for each other": [unary("times", "OUT", "A"), minus("IN", "A", "OUT")],
    "'OUT' is made twice": [unary("times", "IN", "OUT"), unary("square", "IN", "OUT")],
    "No step gives the output 'OUT'": [unary("times", "IN", "A")],
    "has no input 'IN', but 'x'": [step("times", {"IN": "IN"}, {"y": "OUT"})],
    "has no output 'q'": [step("times", {"x": "IN"}, {"q": "OUT"})],
    "lacks its input 'right'": [step("minus", {"left": "IN"}, {"y": "OUT"})],
    "broken > broken": [step("broken", {"IN": "IN"}, {"OUT": "OUT"})],
}


def random_steps(random, count):
    """Makes steps in any order. Returns them, and the tensors that none of them reads."""
    tensors, unread, steps = ["IN"], set(), []
    for place in range(count):
        target, (first, second) = f"T{place}", random.choices(tensors, k=2)
        model = random.choice(["times", "square", "both.ways", "minus", "minus"])
        steps.append(
            minus(first, second, target) if model == "minus" else unary(model, first, target)
        )
        unread = unread - {first, second if model == "minus" else first} | {target}
        tensors.append(target)
    random.shuffle(steps)
    return steps, sorted(unread)
