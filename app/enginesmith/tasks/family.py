"""What every process knows about a family of tasks."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar, cast

import msgspec

from enginesmith.core.signature import Signature
from enginesmith.tasks import FAMILIES, import_part

Stored = TypeVar("Stored")
Request = TypeVar("Request", bound=msgspec.Struct)


class Nothing(msgspec.Struct):
    """Stands in where a family stores nothing, or takes no parameters."""


@dataclass(frozen=True)
class Family(Generic[Stored]):
    """Describes a family of tasks. A family's `spec` declares it, as `FAMILY`."""

    # Its folder.
    name: str
    # Completes "It only serves a model that ...".
    serves: str
    # What a build leaves in the signature for serving. A dataclass, if it is shown.
    stores: type[Stored]
    # What a request may state. Each field is None by default.
    parameters: type[msgspec.Struct] = Nothing
    # The field of a build's description that shows what it stored.
    shown_as: str | None = None
    # The type of each of the `TaskAnswer.fields` that it gives.
    answers: Mapping[str, Any] = field(default_factory=dict)

    def owns(self, signature: Signature) -> bool:
        return signature.family == self.name

    def stored(self, signature: Signature) -> Stored:
        """Reads what the build of one of this family's models stored."""
        return msgspec.convert(signature.task, self.stores)

    def mark(self, signature: Signature, stored: Stored) -> Signature:
        """Returns the signature as that of one of this family's models."""
        return replace(signature, family=self.name, task=msgspec.to_builtins(stored))


def families() -> list[Family[Any]]:
    return [import_part(name, "spec").FAMILY for name in FAMILIES]


def describe_tasks(signature: Signature | None) -> dict[str, Any]:
    """Returns the families' fields of a build's description. At most one is not None."""
    fields: dict[str, Any] = {family.shown_as: None for family in families() if family.shown_as}
    for family in families():
        if family.shown_as and signature and family.owns(signature):
            fields[family.shown_as] = family.stored(signature)
    return fields


def shown_types() -> dict[str, Any]:
    """Returns the type of each field that `describe_tasks` gives."""
    types: dict[str, Any] = {}
    for family in families():
        if family.shown_as:
            types[family.shown_as] = family.stores | types.get(family.shown_as)
    return types


def parameter_owners() -> dict[str, list[Family[Any]]]:
    """Returns the families that take each parameter of a request."""
    owners: dict[str, list[Family[Any]]] = {}
    for family in families():
        for name in family.parameters.__struct_fields__:
            owners.setdefault(name, []).append(family)
    return owners


def with_task_parameters(request: type[Request]) -> type[Request]:
    """Adds the parameters of every family to a protocol's type for requests."""
    added = {
        one.name: (one.name, one.type, None)
        for family in families()
        for one in msgspec.structs.fields(family.parameters)
    }
    extended = msgspec.defstruct(
        request.__name__, added.values(), bases=(request,), module=request.__module__
    )
    return cast(type[Request], extended)
