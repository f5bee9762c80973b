"""Reads the options of a build from form fields or a JSON body, and checks them together."""

import difflib
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from enginesmith.core.options.declaration import Option
from enginesmith.core.options.values import invalid_option, plain_name, stated
from enginesmith.core.profiles import DEFAULT_PROFILE
from enginesmith.options.build import (
    BUILD_OPTIONS,
    FILE_OPTIONS,
    GROUPS,
    NO_TASK,
    SHAPE_OPTIONS,
    BuildOptions,
)
from enginesmith.options.shapes import check_profiles, join_shapes

_TRTEXEC_NAMES = {name.replace("_", ""): name for name in SHAPE_OPTIONS}


def parse_options(given: Mapping[str, object], default_backend: str = "auto") -> BuildOptions:
    """Reads values that are text, as in a form, or JSON values. Empty ones count as not given."""
    values: dict[str, Any] = {"backend": default_backend}
    for typed_name, typed in given.items():
        name = _known_name(typed_name)
        if (value := stated(typed)) is not None:
            values[name] = _read(BUILD_OPTIONS[name], value)

    if values.get("task") == NO_TASK:
        del values["task"]

    shapes = [values.pop(name, {}) for name in SHAPE_OPTIONS]
    ways = [way for way in ("profiles", "dims") if values.get(way)]
    if any(shapes):
        ways.append("min/opt/max_shapes")
        values["profiles"] = {DEFAULT_PROFILE: join_shapes(*shapes)}
    if len(ways) > 1:
        raise invalid_option(ways[0], f"it and {ways[1]} both state profiles. Keep one.")

    options = BuildOptions(**values)
    check_profiles("opt_shapes" if any(shapes) else "profiles", options.profiles)
    for name, value in values.items():
        _check_task(BUILD_OPTIONS[name], value, options.task)
    for group in GROUPS:
        group.check(options)
    return options


def revise_options(
    earlier: BuildOptions, given: Mapping[str, object], default_backend: str
) -> BuildOptions:
    """Gives `earlier` with the changes in `given`, where None resets an option."""
    changes = {_known_name(name): value for name, value in given.items()}
    kept = msgspec.json.decode(msgspec.json.encode(earlier))
    if changes.keys() & {"profiles", "dims", *SHAPE_OPTIONS}:
        del kept["profiles"], kept["dims"]
    if "task" in changes:
        task = str(changes["task"]).strip().lower()
        unserved = {n for n, one in BUILD_OPTIONS.items() if one.tasks and task not in one.tasks}
        kept = {name: value for name, value in kept.items() if name not in unserved}
    return parse_options(kept | changes, default_backend)


def require_files(options: BuildOptions, present: Collection[str]) -> None:
    """Refuses options that need a file whose name is not among those `present`."""
    for group in GROUPS:
        group.require_files(options, present)


def refuse_unused_files(options: BuildOptions, sent: Collection[str]) -> None:
    """Refuses an upload's file that only serves other tasks. A rebuild may leave one unused."""
    for name in sent:
        tasks = FILE_OPTIONS[name].tasks
        if tasks and options.task not in tasks:
            raise invalid_option("task", f"a {name} needs one of {', '.join(tasks)}.")


def refuse_for_pipeline(options: BuildOptions, files: Collection[str]) -> None:
    """Refuses the options and files that only an ONNX model has a use for."""
    usual = vars(BuildOptions(tolerance=options.tolerance))
    unusual = [name for name, value in vars(options).items() if value != usual[name]]
    for name in (*unusual, *(file for file in files if file != "examples")):
        raise invalid_option(name, "a pipeline has no use for it. Give it to one of its models.")


def _known_name(typed: str) -> str:
    name = plain_name(typed)
    name = _TRTEXEC_NAMES.get(name, name)
    if name not in BUILD_OPTIONS:
        close = difflib.get_close_matches(name[:64], BUILD_OPTIONS, n=1)
        hint = f"Did you mean '{close[0]}'?" if close else f"Use: {', '.join(BUILD_OPTIONS)}."
        raise invalid_option(typed[:64], f"there is no such option. {hint}")
    return name


def _read(option: Option, typed: object) -> object:
    if isinstance(typed, str) and typed.lower().endswith(".json"):
        problem = "it names a file, not its content. With curl, put @ before it."
        raise invalid_option(option.name, problem)
    value = option.read(typed)
    # Postgres keeps no NUL, and JSON no half of a surrogate pair.
    with suppress(UnicodeError):
        if b"\\u0000" not in msgspec.json.encode(value):
            return value
    problem = "a name in it holds a NUL, or bytes that are not UTF-8 text."
    raise invalid_option(option.name, problem)


def _check_task(option: Option, value: object, task: str | None) -> None:
    if option.tasks and task not in option.tasks and value != option.default:
        *others, last = option.tasks
        served = f"the tasks {', '.join(others)} and {last}" if others else f"task={last}"
        fix = f"Add {'one' if others else 'that'}, or drop this."
        raise invalid_option(option.name, f"it only serves {served}. {fix}")
