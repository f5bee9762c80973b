"""The options of a build that hold for every task."""

import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from enginesmith.core.options.declaration import Option, OptionGroup, option
from enginesmith.core.options.values import (
    invalid_option,
    is_object,
    parse_json,
    parse_object,
    parse_pairs,
)
from enginesmith.core.profiles import Range
from enginesmith.core.shapes import Shape
from enginesmith.options.shapes import DIMS_EXAMPLE, SHAPES_EXAMPLE, parse_dims, parse_shapes

_PAD_EXAMPLE = "input_ids:0,attention_mask:0"
_STATE_EXAMPLE = "h=next_h,c=next_c"


def _parse_pad(name: str, value: object) -> dict[str, float] | Literal["off"]:
    if (word := str(value).lower()) in ("auto", "off"):
        return "off" if word == "off" else {}
    if is_object(value):
        return parse_object(name, value, '{"input_ids": 0}', _parse_fill)
    return parse_pairs(name, str(value), ":", _PAD_EXAMPLE, _parse_fill)


def _parse_fill(text: str) -> float:
    with suppress(ValueError):
        if math.isfinite(fill := float(text)):
            return fill
    raise ValueError(f"'{text[:40]}' is not a finite number")


def _parse_state(name: str, value: object) -> object:
    if is_object(value):
        return parse_json(name, value, dict[str, str], '{"state": "next_state"}')
    return parse_pairs(name, str(value), "=", _STATE_EXAMPLE, str)


@dataclass(frozen=True)
class EngineOptions(OptionGroup):
    FILES = (
        Option(
            "examples",
            Path,
            "Examples",
            "A JSON list of requests with their right replies, which each build must give.",
        ),
        Option(
            "sample", Path, "Sample inputs", "An .npz of real inputs, for verification and int8."
        ),
        Option("labels", Path, "Labels", "A text file with a class name on each line."),
    )

    # "auto" is settled before a build is queued.
    backend: Literal["auto", "tensorrt", "onnxruntime"] = option(
        "Backend",
        "What runs the model. auto is TensorRT if the host can run it.",
        default="auto",
        shown_as={
            "": "The service's default",
            "auto": "TensorRT if it runs here",
            "tensorrt": "TensorRT",
            "onnxruntime": "ONNX Runtime",
        },
    )
    precision: Literal["model", "fp16", "int8", "auto"] = option(
        "Precision",
        "By default as exported. int8 calibrates on the sample; auto is the fastest that verifies.",
        default="model",
        shown_as={
            "model": "As exported",
            "fp16": "FP16",
            "int8": "INT8",
            "auto": "The fastest that verifies",
        },
    )
    batching: Literal["auto", "off"] = option(
        "Batching",
        "Whether requests may share a run, if the build shows that no row affects another.",
        default="auto",
        shown_as={"auto": "Where rows are independent", "off": "Off"},
    )
    dynamic_batch: bool = option(
        "Free the batch size", "Frees the batch size of a model exported with a fixed one.", False
    )
    fallback: bool = option(
        "Fall back to ONNX Runtime", "Builds for ONNX Runtime if TensorRT refuses the model.", False
    )
    refit: bool = option("Refittable", "Lets the engine's weights be replaced later.", False)
    pad: dict[str, float] | Literal["off"] = option(
        "Padding",
        "Lets unequal lengths share a batch: auto (where proved harmless), off, or fill values.",
        default={},
        parse=_parse_pad,
        example=_PAD_EXAMPLE,
        shown_as={"": "auto"},
    )
    state: dict[str, str] = option(
        "State between requests",
        "For sequences, each state input and the output that feeds it.",
        default={},
        parse=_parse_state,
        example=_STATE_EXAMPLE,
    )
    workspace_mb: Annotated[int, Meta(ge=1, le=2**20)] | None = option(
        "Workspace, MB", "The most GPU memory that the builder may use."
    )
    tolerance: Annotated[float, Meta(gt=0)] | None = option(
        "Tolerance",
        "The error that verification allows, in place of the precision's own.",
        example="0.01",
    )
    # As stated: inputs may be missing, and nothing has been checked against the graph yet.
    profiles: dict[str, dict[str, Range]] = option(
        "Profiles",
        "Named profiles, as JSON.",
        default={},
        example='{"small": {"input": {"min": [1, 8], "opt": [4, 8], "max": [8, 8]}}}',
    )
    dims: dict[str, tuple[int, int, int]] = option(
        "Dimensions",
        "One profile, by the names of dimensions: a size, or min:opt:max.",
        default={},
        parse=parse_dims,
        example=DIMS_EXAMPLE,
    )

    @property
    def fills(self) -> dict[str, float]:
        return {} if self.pad == "off" else self.pad

    def check(self) -> None:
        if self.fills and self.batching == "off":
            raise invalid_option("pad", "padding only serves batching, which is off. Drop one.")

    def require_files(self, present: Collection[str]) -> None:
        if self.precision == "int8" and not {"sample", "examples"}.intersection(present):
            fix = "Upload them as 'sample', an .npz by input name, or as 'examples'."
            raise invalid_option("precision", f"int8 calibrates on real inputs. {fix}")


@dataclass(frozen=True)
class TrtexecShapes:
    """One profile, as trtexec spells it. A build stores it under `profiles`."""

    min_shapes: dict[str, Shape] | None = option(
        "Smallest shapes",
        "One profile's smallest shapes.",
        parse=parse_shapes,
        example=SHAPES_EXAMPLE,
        aliases=("--minShapes",),
    )
    opt_shapes: dict[str, Shape] | None = option(
        "Optimal shapes",
        "The shapes that it is tuned for. Given alone, they are the only ones.",
        parse=parse_shapes,
        aliases=("--optShapes", "--shapes"),
    )
    max_shapes: dict[str, Shape] | None = option(
        "Largest shapes", "Its largest shapes.", parse=parse_shapes, aliases=("--maxShapes",)
    )
