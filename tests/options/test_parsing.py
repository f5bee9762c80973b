"""Properties of the option parsers: any spelling reads alike, and any mistake is InvalidInput."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from enginesmith.core.errors import InvalidInput
from enginesmith.options.build import BUILD_OPTIONS, BuildOptions
from enginesmith.options.parsing import parse_options, revise_options
from enginesmith.options.shapes import parse_dims, parse_shapes
from enginesmith.tasks.pictures.options import ImageOptions

PIECES = [*",:=x'\" \n\t{}[]-.*\\\0\ufeff\ud800\u00d7\u0663", "1", "0", "8", "9" * 12, "9" * 5000]
PIECES += ["a", "nan", "inf", "1e999", "true", "null", "scalar", "imagenet", '"\\u0000"']
KEYS = ["min", "opt", "max", "values", "a", "*", "", "it's", "a,b", *vars(ImageOptions())]

texts = st.lists(st.sampled_from(PIECES), max_size=10).map("".join)
leaves = st.none() | st.booleans() | st.integers() | st.floats() | texts
values = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(KEYS) | texts, inner, max_size=3)
    ),
    max_leaves=8,
)
names = st.text("ab/:._0é", min_size=1, max_size=6)
odd_names = st.text("ab:=, '\"\n", min_size=1, max_size=6)
sizes = st.integers(0, 2**31 - 1)
spans = st.lists(sizes, min_size=3, max_size=3).map(sorted)
spaces = st.sampled_from(["", " ", "\t", "  "])


def assert_accepted_back(options):
    """As the catalog stores them, as a rebuild revises them, and as a form would send them."""
    stored = msgspec.json.encode(options)
    assert b"\\u0000" not in stored.replace(b"\\\\", b"")  # Postgres refuses it.
    assert msgspec.json.decode(stored, type=BuildOptions) == options
    assert revise_options(options, {}, "auto") == options
    reported = json.loads(stored).items()
    form = {k: v if isinstance(v, str) else json.dumps(v) for k, v in reported if v is not None}
    assert parse_options(form) == options


def with_its_task(option, value):
    """Without its task, an option is refused whatever its value."""
    tasks = BUILD_OPTIONS[option].tasks
    return {option: value} | ({"task": tasks[0]} if tasks else {})


def right_values(option):
    """Lists values that the option's declaration allows."""
    if option.type is bool:
        return [True, False]
    return option.choices or [option.example or ("query" if option.type is str else 8)]


# These three make one profile together, and tests of their own read them.
@pytest.mark.parametrize("option", [name for name in BUILD_OPTIONS if not name.endswith("_shapes")])
def test_each_option_takes_its_right_values(option):
    declared = BUILD_OPTIONS[option]
    prompts = {"prompts": '{"query": "query: "}'} if option == "default_prompt" else {}
    for value in right_values(declared):
        options = parse_options(with_its_task(option, value) | prompts)
        if declared.example:
            assert getattr(options, option) != declared.default
        else:
            expected = None if (option, value) == ("task", "none") else value
            assert getattr(options, option) == expected
        assert_accepted_back(options)


@pytest.mark.parametrize("option", BUILD_OPTIONS)
@settings(max_examples=60)
@given(value=texts | values | values.map(json.dumps))
def test_any_value_is_read_or_refused_by_name(option, value):
    try:
        options = parse_options(with_its_task(option, value))
    except InvalidInput as error:
        assert msgspec.json.encode(error.body()).startswith(b'{"error":"Option ')  # noqa: PT017
        assert len(error.message) < 1000  # noqa: PT017
    else:
        assert_accepted_back(options)


@given(st.dictionaries(names, st.lists(sizes, min_size=1, max_size=8).map(tuple)), st.data())
def test_shapes_read_alike_however_they_are_typed(shapes, data):
    def pick(*choices):
        return data.draw(spaces) + data.draw(st.sampled_from(choices)) + data.draw(spaces)

    entries = [
        pick(name, f"'{name}'", f'"{name}"') + ":" + pick("x", "X", "\u00d7").join(map(str, shape))
        for name, shape in shapes.items()
    ]
    assert parse_shapes("opt_shapes", pick(",", "\r\n", ",\n").join(entries)) == shapes


@given(st.dictionaries(names, spans), spaces)
def test_dims_read_alike_with_spaces(dims, space):
    text = ",".join(f"{space}{n}{space}={f'{space}:'.join(map(str, s))}" for n, s in dims.items())
    assert parse_dims("dims", text) == {name: tuple(span) for name, span in dims.items()}


@given(st.dictionaries(odd_names, spans), st.dictionaries(odd_names, st.integers(-9, 9)))
def test_any_name_survives_in_json(dims, pad):
    options = parse_options({"dims": dims, "pad": pad})
    assert (options.dims, options.pad) == ({n: tuple(span) for n, span in dims.items()}, pad)
    assert_accepted_back(options)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" ImageNet ", {"*": ImageOptions("imagenet")}),
        ('{"Preset": "imagenet", "size": 256}', {"*": ImageOptions("imagenet", (256, 256))}),
        (
            '{"size": "32 X 100", "channels": "Gray"}',
            {"*": ImageOptions(None, (32, 100), channels="grey")},
        ),
        ('{"mean": 0.5, "std": [1, 1, 1]}', {"*": ImageOptions(mean=(0.5,), std=(1, 1, 1))}),
        (
            '{"Left": "imagenet", "size": {"fit": "CROP"}}',
            {"Left": ImageOptions("imagenet"), "size": ImageOptions(fit="crop")},
        ),
    ],
)
def test_the_forms_of_image(text, expected):
    options = parse_options({"image": text})
    assert options.image == expected
    assert_accepted_back(options)


@pytest.mark.parametrize(
    ("option", "text", "words"),
    [
        ("image", "coco", "no preset 'coco'"),
        ("image", '{"means": 0.5}', "Did you mean 'mean'"),
        ("image", '{"mean": [123.7, 116.3, 103.5]}', 'add "scale": 1'),
        ("image", '{"std": 0}', "std"),
        ("image", '{"mean": [0.5, 0.5]}', "three channels"),
        ("image", '{"fit": "resize", "crop_fraction": 0.9}', "Drop one"),
        ("opt_shapes", "x:1x-1", "'-1' is not a size"),
        ("dims", "batch=8:1:32", "min <= opt <= max"),
        ("minShapes", "x:1", "'x' is missing"),
        ("workspace_mb", "1.5", "a whole number from 1 to 1048576"),
        ("tolerance", "inf", "a number above 0"),
        ("pooling", "cls", "only serves task=embed. Add that"),
        ("max_length", "8", "only serves the tasks embed, rerank, classify and entities. Add one"),
        ("precison", "fp16", "Did you mean 'precision'"),
    ],
)
def test_a_mistake_is_named(option, text, words):
    with pytest.raises(InvalidInput, match=words):
        parse_options({option: text})
