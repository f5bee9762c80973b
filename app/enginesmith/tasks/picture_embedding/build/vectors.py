"""Finds the output that holds a picture's vector."""

from pathlib import Path

import onnx_ir as ir

from enginesmith.core.fixes import Fix, offer
from enginesmith.doctor.graph import graph_files
from enginesmith.doctor.graph.editing import Editor
from enginesmith.doctor.graph.outline import Outline
from enginesmith.doctor.refusal import Refusal, listed, refusal
from enginesmith.tasks.picture_embedding.spec import VECTOR_OUTPUTS


def vector_output(outline: Outline, is_pooled_here: bool) -> str:
    """Returns the model's own vectors or, if they are to be pooled here, its tokens' states."""
    shapes = {value.name: outline.shape(value.name) or () for value in outline.model.graph.output}
    states = [name for name, shape in shapes.items() if len(shape) == 3]
    vectors = [name for name, shape in shapes.items() if len(shape) == 2 or shape[2:] == (1, 1)]
    if is_pooled_here:
        found = ["last_hidden_state"] if "last_hidden_state" in states else states
        if len(found) != 1:
            problem = "with pooling needs one output of [batch, tokens, width]"
            raise mismatch(f"{problem}, and the model has {len(found)}", "Drop pooling.")
        return found[0]
    found = [name for name in VECTOR_OUTPUTS if name in vectors][:1] or vectors
    if len(found) == 1:
        return found[0]
    fix: Fix | str = "Export it with the output image_embeds or pooler_output."
    if states and not found:
        fix = offer("For the class token, use {}. Or pooling=mean.", pooling="cls")
    problem = f"needs one vector for each picture, and the outputs are {listed(shapes)}"
    raise mismatch(problem, fix)


def flattened(path: Path, to: Path, name: str) -> Path:
    """Makes an output of [batch, width, 1, 1], as a convolutional model pools it, a matrix."""
    model = graph_files.load(path)
    edit, outputs = Editor(model), model.graph.outputs
    place, pooled = next(pair for pair in enumerate(outputs) if pair[1].name == name)
    edit.after(pooled)
    outputs[place] = flat = edit.op("Flatten", pooled)
    pooled.name = edit.name(f"{name}/uploaded")
    flat.name, flat.type = name, pooled.type
    flat.shape = pooled.shape and ir.Shape(pooled.shape[:2])
    return graph_files.save(model, to)


def mismatch(problem: str, fix: Fix | str) -> Refusal:
    return refusal("task_mismatch", f"task=embed {problem}.", fix)
