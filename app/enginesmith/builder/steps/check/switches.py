"""Fixes an input that chooses between whole networks, such as a sample rate, for TensorRT-RTX.

With free sizes, RTX 1.4 and 1.6 fail, or access illegal memory, at convolutions in an If that
is decided as it runs. One that a constant decides is gone before the compile.
"""

from pathlib import Path

import numpy as np
from onnx import ModelProto, numpy_helper

from enginesmith.builder.steps.context import BuildContext
from enginesmith.core.findings import Finding
from enginesmith.core.fixes import joined, offer
from enginesmith.core.tensors import Arrays
from enginesmith.doctor.graph.outline import Outline, edited_copy
from enginesmith.doctor.profiles.space import Space


def with_fixed_switches(
    build: BuildContext, outline: Outline, graph: Path, space: Space, sample: Arrays | None
) -> Path:
    """Records their values in the recipe. The inputs stay, so that requests do not change."""
    recipe, specs = build.recipe, {spec.name: spec for spec in space.specs}
    if build.compiler.compiles_at_run_time and space.axes and not build.job.earlier:
        recipe.fixed_values = {
            name: int(sample[name].flat[0]) if sample and name in sample else tested
            for name, tested in space.switches.items()
            if specs[name].dtype.kind in "iu" and _chooses_convolutions(outline, name)
        }
    if not recipe.fixed_values:
        return graph
    space.switches |= recipe.fixed_values

    def fix(model: ModelProto) -> None:
        for name, value in recipe.fixed_values.items():
            array = np.full(specs[name].shape, value, specs[name].dtype)
            model.graph.initializer.append(numpy_helper.from_array(array, f"{name}__fixed"))
            for node in model.graph.node:
                node.input[:] = [f"{one}__fixed" if one == name else one for one in node.input]

    for name, value in recipe.fixed_values.items():
        message = (
            f"Input '{name}' chooses between branches that TensorRT-RTX cannot run with free "
            f"sizes, so this engine takes only {name} = {value}."
        )
        advice = joined(
            "For another value, upload a sample that has it.",
            offer("Or use {}.", backend="onnxruntime"),
        )
        build.note(Finding("warning", "switch_fixed", message, advice, input=name))
    return edited_copy(graph, build.job.work_dir, fix)


def _chooses_convolutions(outline: Outline, name: str) -> bool:
    decided = outline.downstream([name])
    decides = any(node.op == "If" and node.input(0) in decided for node in outline.nodes)
    return decides and any(node.op == "Conv" and node.parent for node in outline.nodes)
