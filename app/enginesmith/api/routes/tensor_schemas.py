"""A build's inputs and outputs, as the management routes describe them."""

from pydantic import BaseModel, Field

from enginesmith.core.signature import Signature
from enginesmith.core.tensors import TensorSpec


class InputAxis(BaseModel):
    input: str
    axis: int


class AxisRule(BaseModel):
    """What the model asks of a free axis, beyond the range in a profile."""

    axis: int
    multiple_of: int
    sum_of: list[InputAxis] = Field(description="If any, its size is their sum, plus `offset`.")
    offset: int
    broadcasts: bool = Field(description="It may be 1, whatever the other axes of its name are.")


class Tensor(BaseModel):
    name: str
    datatype: str
    shape: list[int] = Field(description="-1 is a free dimension.")
    dim_names: list[str | None]
    batch_axis: int | None = Field(
        description="Where requests are stacked. Null if they are not, or if a whole run shares it."
    )

    @classmethod
    def of(cls, spec: TensorSpec, signature: Signature) -> "Tensor":
        return cls(
            name=spec.name,
            datatype=spec.datatype,
            shape=list(spec.shape),
            dim_names=list(spec.dim_names) or [None for _ in spec.shape],
            batch_axis=spec.batch_axis if signature.batchable else None,
        )


class Input(Tensor):
    optional: bool = Field(description="It has a stored default, so a request may leave it out.")
    axis_rules: list[AxisRule]

    @classmethod
    def of(cls, spec: TensorSpec, signature: Signature) -> "Input":
        rules = [
            AxisRule(
                axis=rule.axis,
                multiple_of=rule.multiple_of,
                sum_of=[InputAxis(input=name, axis=axis) for name, axis in rule.sum_of],
                offset=rule.offset,
                broadcasts=rule.broadcasts,
            )
            for rule in signature.axis_rules
            if rule.input == spec.name
        ]
        return cls(**dict(Tensor.of(spec, signature)), optional=spec.optional, axis_rules=rules)
