"""x.view(1, -1): a baked-in batch size that fails nowhere, and puts all rows into one."""

from onnx import ValueInfoProto

from enginesmith.backends.interface import RunError
from enginesmith.core.tensors import Arrays, Shape, fits
from enginesmith.doctor.graph.outline import Outline, shape_of
from enginesmith.doctor.profiles.planning import BadCorner, PlannedProfile
from enginesmith.doctor.profiles.prober import Prober
from enginesmith.doctor.profiles.space import Sizes, Space, resized


def flattened_batch(
    outline: Outline, prober: Prober, base: Sizes, planned: PlannedProfile
) -> BadCorner | None:
    """Two rows of input give one of output, against what the model itself declares."""
    space = prober.space
    if not space.has_leading_batch() or planned.spans[space.batch[0]][2] < 2:
        return None
    sizes = resized(base, space.batch, 2)
    try:
        two = prober.case(sizes).outputs
        if (flaw := lost_rows(outline, space, two)) is None:
            return None
        one = prober.case(resized(base, space.batch, 1)).outputs
    except RunError:
        return None
    names = [value.name for value in outline.model.graph.output]
    doubles = all(one[n].shape[:1] == (1,) and two[n].size == 2 * one[n].size for n in names)
    return BadCorner(planned, "max", sizes, RunError(flaw)) if doubles else None


def lost_rows(outline: Outline, space: Space, outputs: Arrays) -> str | None:
    """`outputs` are for several rows of input."""
    batch_names = {space.axes[place].name for place in space.batch}
    for value in outline.model.graph.output:
        shape = outputs[value.name].shape
        if shape[:1] == (1,) and _contradicts(value, shape, batch_names):
            return f"output '{value.name}' has all rows in one, as {list(shape)}"
    return None


def _contradicts(value: ValueInfoProto, shape: Shape, batch_names: set[str | None]) -> bool:
    declared = shape_of(value.type) or ()
    if len(declared) != len(shape):
        return False
    return not fits(shape, declared) or value.type.tensor_type.shape.dim[0].dim_param in batch_names
