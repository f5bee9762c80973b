"""Turns a Triton ensemble into a pipeline that calls the same models."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from enginesmith.cli.deployment.ensemble_code import write_pipeline
from enginesmith.cli.deployment.ensemble_steps import (
    BrokenEnsemble,
    Port,
    Ports,
    connect,
    onnx_ports,
    stated_ports,
)
from enginesmith.cli.deployment.plan import Declared
from enginesmith.cli.deployment.triton_repository import NotServed, TritonModel
from enginesmith.cli.exits import mistake
from enginesmith.core.tensors import DTYPES

_BY_HAND = "Write it as a pipeline, which can hold your own Python."


def convert_ensemble(
    folder: Path, ensemble: TritonModel, read_member: Callable[[str], TritonModel], code: Path
) -> TritonModel:
    """Writes the pipeline to the file `code`, and returns the ensemble with its uploads."""
    _require_plain_names(config := ensemble.config)
    try:
        uses, members = _members(config, read_member)
        ports = {name: _ports_of(members[name], version) for name, version in uses.items()}
        own = stated_ports(config)
        declared = {
            "INPUTS": _declarations(config.input, own.inputs),
            "OUTPUTS": _declarations(config.output, own.outputs),
        }
        text = write_pipeline(folder.name, declared, *connect(config, ports))
    except BrokenEnsemble as error:
        raise mistake(f"{folder / 'config.pbtxt'}: {error}") from None
    code.write_bytes(text.encode())
    versions = {
        number: Declared(code, {}, extras={"version": number}, uses=dict(uses))
        for number in ensemble.numbers
    }
    notes = list(ensemble.notes)
    configs = (config, *(member.config for member in members.values()))
    if any(output.label_filename for one in configs for output in one.output):
        notes.append("label_filename: a pipeline's classes have numbers, and no labels")
    return replace(ensemble, versions=versions, notes=notes)


def _require_plain_names(config: Any) -> None:
    steps = config.ensemble_scheduling.step
    mapped = (name for step in steps for name in (*step.input_map, *step.output_map))
    for name in (*(one.name for one in (*config.input, *config.output)), *mapped):
        if not name.isprintable():
            raise NotServed(f"A pipeline takes no tensor named {name!a:.80}. Rename it.")


def _members(
    config: Any, read_member: Callable[[str], TritonModel]
) -> tuple[dict[str, int], dict[str, TritonModel]]:
    """Returns the version that the steps use of each model, and those models."""
    if not (config.ensemble_scheduling.step and config.input and config.output):
        raise BrokenEnsemble("An ensemble needs input, output and ensemble_scheduling's steps.")
    uses, members = dict[str, int](), {}
    for step in config.ensemble_scheduling.step:
        name = step.model_name
        try:
            members[name] = member = read_member(name)
        except NotServed:
            raise NotServed(f"Its step '{name}' is not imported. {_BY_HAND}") from None
        if member.config.HasField("sequence_batching"):
            raise NotServed(
                f"Its step '{name}' takes sequences, and a pipeline has none. Call that model "
                "from the client, or pass its state as an input and an output."
            )
        version = step.model_version if step.model_version > 0 else max(member.versions)
        if version not in member.versions:
            raise BrokenEnsemble(
                f"A step needs version {version} of '{name}', which is not imported. Check that "
                "model's folders and its version_policy."
            )
        if uses.setdefault(name, version) != version:
            raise NotServed(
                f"It uses two versions of '{name}', and a pipeline has one of each model. Copy "
                "one to a model of another name."
            )
    return uses, members


def _ports_of(member: TritonModel, version: int) -> Ports:
    if member.is_ensemble:
        return stated_ports(member.config)
    return onnx_ports(member.config, member.versions[version].model)


def _declarations(tensors: Any, ports: Mapping[str, Port]) -> dict[str, str]:
    from tritonclient.grpc.model_config_pb2 import DataType

    declared = {}
    for tensor in tensors:
        kind = DataType.Name(tensor.data_type).removeprefix("TYPE_").replace("STRING", "BYTES")
        port = ports[tensor.name]
        if kind not in DTYPES:
            raise BrokenEnsemble(f"{tensor.name!r} has no data_type.")
        if port.reshaped is not None:
            raise NotServed(
                f"Its own {tensor.name!r} has a reshape. Put that in its step's own config."
            )
        shape = ",".join(map(str, port.shape or ()))
        declared[tensor.name] = f"{kind}[{shape}]{'?' * port.optional}"
    return declared
