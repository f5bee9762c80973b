"""Puts an ensemble's steps in order, and checks that their tensors fit together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnx import ModelProto

from enginesmith.cli.deployment.ensemble_code import Change, EnsembleStep, Origin, Reshape
from enginesmith.core.names import quoted
from enginesmith.core.tensors import FREE, Shape
from enginesmith.doctor.graph.model_file import read_model


class BrokenEnsemble(Exception):
    """Triton would not load it either."""


@dataclass(frozen=True)
class Port:
    """Describes an input or an output, as an ensemble's other steps see it."""

    # With its batch. None if it is not known.
    shape: Shape | None
    # The ONNX file's own, if the config has a `reshape`.
    reshaped: Shape | None = None
    optional: bool = False


@dataclass(frozen=True)
class Ports:
    inputs: dict[str, Port]
    outputs: dict[str, Port]


def stated_ports(config: Any) -> Ports:
    batch = (FREE,) if config.max_batch_size else ()

    def port(tensor: Any) -> Port:
        reshaped = (*batch, *tensor.reshape.shape) if tensor.HasField("reshape") else None
        return Port((*batch, *tensor.dims), reshaped, getattr(tensor, "optional", False))

    inputs, outputs = (
        {one.name: port(one) for one in side} for side in (config.input, config.output)
    )
    return Ports(inputs, outputs)


def onnx_ports(config: Any, model: Path) -> Ports:
    """Reads them from the file, as a config need not list them, and adds each `reshape`."""
    graph, stated = read_model(model, ModelProto).graph, stated_ports(config)
    defaults = {tensor.name for tensor in graph.initializer}

    def port(value: Any, given: Port | None) -> Port:
        tensor, optional = value.type.tensor_type, value.name in defaults
        if given and (given.reshaped is not None or not tensor.HasField("shape")):
            return replace(given, optional=optional)
        shape = tuple(dim.dim_value if dim.dim_value > 0 else FREE for dim in tensor.shape.dim)
        return Port(shape if tensor.HasField("shape") else None, None, optional)

    return Ports(
        {value.name: port(value, stated.inputs.get(value.name)) for value in graph.input},
        {value.name: port(value, stated.outputs.get(value.name)) for value in graph.output},
    )


def connect(
    config: Any, members: Mapping[str, Ports]
) -> tuple[list[EnsembleStep], dict[str, Origin]]:
    """Returns the steps, each after those that it reads from, and the ensemble's outputs."""
    own = stated_ports(config)
    # By the ensemble's name for each tensor that is there so far: its origin, and its shape.
    tensors = {
        name: (Origin(None, name, optional=port.optional), port.shape)
        for name, port in own.inputs.items()
    }

    def take(tensor: str, port: Port, taker: str) -> Origin:
        origin, shape = tensors[tensor]
        changes = [*origin.changes, *_batch_change(shape, port.shape, tensor, taker)]
        if port.shape is not None and port.reshaped is not None:
            changes.append(_reshape(port.shape, port.reshaped, tensor))
        return replace(origin, changes=tuple(changes), optional=origin.optional and port.optional)

    steps = []
    for place, step in enumerate(_in_order(config)):
        model, ports = step.model_name, members[step.model_name]
        _check_names(step, ports)
        inputs = {
            name: take(step.input_map[name], port, f"'{model}'")
            for name, port in ports.inputs.items()
            if name in step.input_map
        }
        for name, tensor in sorted(step.output_map.items()):
            if tensor in tensors:
                raise BrokenEnsemble(f"The tensor {tensor!r} is made twice.")
            port, origin = ports.outputs[name], Origin(place, name)
            if port.shape is not None and port.reshaped is not None:
                origin = Origin(place, name, (_reshape(port.reshaped, port.shape, tensor),))
            tensors[tensor] = origin, port.shape
        wanted = sorted(step.output_map) if len(step.output_map) < len(ports.outputs) else []
        steps.append(EnsembleStep(model, inputs, wanted))
    if lacking := sorted(own.outputs.keys() - tensors.keys()):
        raise BrokenEnsemble(f"No step gives the output {lacking[0]!r}.")
    return steps, {name: take(name, port, "the ensemble") for name, port in own.outputs.items()}


def _in_order(config: Any) -> list[Any]:
    known, waiting = {one.name for one in config.input}, list(config.ensemble_scheduling.step)
    ordered: list[Any] = []
    while waiting:
        ready = [step for step in waiting if known.issuperset(step.input_map.values())]
        if not ready:
            raise BrokenEnsemble(_why_stuck(waiting, known))
        known.update(tensor for step in ready for tensor in step.output_map.values())
        waiting = [step for step in waiting if step not in ready]
        ordered += ready
    return ordered


def _why_stuck(waiting: Sequence[Any], known: set[str]) -> str:
    made = known.union(*(step.output_map.values() for step in waiting))
    for step in waiting:
        if lacking := sorted(set(step.input_map.values()) - made):
            return f"'{step.model_name}' reads {lacking[0]!r}, which no input or step gives."
    return f"The steps of {quoted([step.model_name for step in waiting])} wait for each other."


def _check_names(step: Any, ports: Ports) -> None:
    model = step.model_name
    for side, mapped, own in (
        ("input", step.input_map, ports.inputs),
        ("output", step.output_map, ports.outputs),
    ):
        if unknown := sorted(set(mapped) - own.keys()):
            raise BrokenEnsemble(
                f"'{model}' has no {side} {unknown[0]!r}, but {quoted(own)}. In an {side}_map, "
                "the key is the model's own name for it."
            )
    for name, port in ports.inputs.items():
        if not port.optional and name not in step.input_map:
            raise BrokenEnsemble(f"The input_map of '{model}' lacks its input {name!r}.")


def _batch_change(
    given: Shape | None, wanted: Shape | None, tensor: str, taker: str
) -> list[Change]:
    """Adds or drops a batch of one row, as Triton does where only one of two models batches."""
    if given is None or wanted is None or len(given) == len(wanted):
        return []
    if len(wanted) == len(given) + 1 and wanted[0] in (FREE, 1):
        return ["add_batch"]
    if len(given) == len(wanted) + 1 and given[0] in (FREE, 1):
        return ["drop_batch"]
    raise BrokenEnsemble(f"{tensor!r} has shape {list(given)}, but {taker} takes {list(wanted)}.")


def _reshape(before: Shape, after: Shape, tensor: str) -> Reshape:
    if before.count(FREE) != after.count(FREE):
        raise BrokenEnsemble(f"{tensor!r} cannot be reshaped from {list(before)} to {list(after)}.")
    return Reshape(before, after)
