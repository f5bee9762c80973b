"""How one engine's inputs and outputs differ from another's, as its clients would find."""

from collections.abc import Iterator
from dataclasses import dataclass

from enginesmith.core.findings import Finding
from enginesmith.core.fixes import advise, joined
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import TensorSpec, fits

INTERFACE_CHANGED = "interface_changed"

_NAMED = 5


@dataclass(frozen=True)
class Change:
    message: str
    # A request that works now would fail, or its reply would have another form.
    breaking: bool = True


def interface_changes(old: Signature, new: Signature) -> list[Change]:
    """Lists how the inputs and outputs changed.

    Those that break come first. The ranges of profiles are left out.
    """
    # Of a pipeline, only what it declares is known.
    pipelines = [one.pipeline for one in (old, new) if one.pipeline]
    changes: list[Change] = []
    if all(one.inputs is not None for one in pipelines):
        changes += _input_changes(old, new)
    if all(one.outputs is not None for one in pipelines):
        changes += _output_changes(old, new)
    return sorted(changes, key=lambda change: not change.breaking)


def interface_warning(
    live: Signature, live_version: int, new: Signature, new_version: int
) -> Finding | None:
    if not (changes := interface_changes(live, new)):
        return None
    told = [change.message for change in changes[:_NAMED]]
    told += [f"There are {len(changes) - _NAMED} more."] if len(changes) > _NAMED else []
    effect = "Its clients will have to change." if changes[0].breaking else "Requests still work."
    if new_version == live_version:
        earlier, kind = f"the build of version {live_version} that was live", "a rebuild"
        remedy = "rebuild with the earlier options, or roll back to that build"
    else:
        earlier, kind = f"version {live_version}, which was live", "an upload"
        remedy = f"delete this version, or roll back to version {live_version}"
    return Finding(
        "warning",
        INTERFACE_CHANGED,
        f"The inputs or outputs differ from those of {earlier}. {' '.join(told)} {effect}",
        joined(
            f"If that is a mistake, {remedy}.",
            advise(f"With {{}}, {kind} can be compared before it goes live.", stage=True),
        ),
    )


def _input_changes(old: Signature, new: Signature) -> Iterator[Change]:
    before, after = _by_name(old.inputs), _by_name(new.inputs)
    for name, was in before.items():
        if (now := after.get(name)) is None:
            yield Change(f"Input '{name}' is gone.")
            continue
        if (was.datatype, was.shape) != (now.datatype, now.shape):
            is_wider = was.datatype == now.datatype and fits(was.shape, now.shape)
            yield Change(f"Input '{name}' was {_form(was)}, and is {_form(now)}.", not is_wider)
        if was.optional and not now.optional:
            yield Change(f"Input '{name}' is no longer optional.")
        if was.bounds and now.bounds and was.bounds != now.bounds:
            is_wider = now.bounds[0] <= was.bounds[0] and was.bounds[1] <= now.bounds[1]
            message = f"Input '{name}' took values in {list(was.bounds)}, and takes"
            yield Change(f"{message} {list(now.bounds)}.", not is_wider)
        if name in old.images and name not in new.images:
            yield Change(f"Input '{name}' no longer takes pictures.")
        elif name in old.images and old.images[name] != new.images[name]:
            yield Change(f"Input '{name}' prepares its pictures in another way.", breaking=False)
        if (value := new.fixed_values.get(name)) not in (None, old.fixed_values.get(name)):
            yield Change(f"Input '{name}' takes only {value}.")
    for name, now in after.items():
        if name not in before:
            yield Change(f"Input '{name}' is new: {_form(now)}.", not now.optional)


def _output_changes(old: Signature, new: Signature) -> Iterator[Change]:
    before, after = _by_name(old.outputs), _by_name(new.outputs)
    for name, was in before.items():
        if (now := after.get(name)) is None:
            yield Change(f"Output '{name}' is gone.")
        elif (was.datatype, was.shape) != (now.datatype, now.shape):
            # A size that is free on one side follows the inputs, which may well give the other's.
            may_agree = fits(was.shape, now.shape) or fits(now.shape, was.shape)
            breaks = was.datatype != now.datatype or not may_agree
            yield Change(f"Output '{name}' was {_form(was)}, and is {_form(now)}.", breaks)
        if now and old.labels.get(name) and old.labels[name] != new.labels.get(name):
            yield _label_change(name, old.labels[name], new.labels.get(name, []))
    for name, now in after.items():
        if name not in before:
            yield Change(f"Output '{name}' is new: {_form(now)}.", breaking=False)


def _label_change(output: str, old: list[str], new: list[str]) -> Change:
    for index, (was, now) in enumerate(zip(old, new, strict=False)):
        if was != now:
            return Change(f"Class {index} of '{output}' was '{was[:80]}', and is '{now[:80]}'.")
    return Change(f"Output '{output}' had {len(old)} labels, and has {len(new)}.")


def _by_name(specs: list[TensorSpec]) -> dict[str, TensorSpec]:
    return {spec.name: spec for spec in specs}


def _form(spec: TensorSpec) -> str:
    return f"{spec.datatype} {list(spec.shape)}"
