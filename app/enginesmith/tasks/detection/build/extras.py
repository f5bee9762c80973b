"""Finds a YOLO's masks, key points or angles, and makes outputs of their columns."""

import onnx_ir as ir

from enginesmith.core.tensors import Array, Arrays, is_float
from enginesmith.tasks.detection.build.clues import Clues
from enginesmith.tasks.detection.build.nodes import HeadEditor
from enginesmith.tasks.detection.build.observed_run import ObservedRun
from enginesmith.tasks.detection.build.source import Extras
from enginesmith.tasks.detection.spec import ANGLES, KEYPOINT_SCORES, KEYPOINTS, MASK_WEIGHTS


def find_extras(observed: ObservedRun, clues: Clues, columns: int, label_count: int) -> Extras:
    """Tells what shares this many columns with the classes."""
    if clues.task == "obb":
        return Extras(is_rotated=True)
    if clues.task == "pose":
        points, values = clues.numbers("kpt_shape") or (0, 0)
        return Extras(points=points, point_values=values) if values in (2, 3) else Extras()
    for name, maps in observed.outputs.items():
        if maps.ndim != 4 or not is_float(maps.dtype) or not 0 < maps.shape[1] < columns:
            continue
        _, weights, height, width = maps.shape
        # With no word from the metadata, it could also be a map of features.
        fits = label_count == columns - weights if label_count else len(observed.outputs) == 2
        covers_input = height * observed.width == width * observed.height
        if clues.task == "segment" or (fits and covers_input and not clues.task):
            return Extras(name, weights, (height, width))
    return Extras()


def extra_shapes(extras: Extras) -> dict[str, tuple[int, ...]]:
    """Returns the outputs, each with the shape of what it holds for one candidate."""
    if extras.points:
        scores = {KEYPOINT_SCORES: (extras.points,)} if extras.point_values == 3 else {}
        return {KEYPOINTS: (extras.points, 2), **scores}
    if extras.weights:
        return {MASK_WEIGHTS: (extras.weights,)}
    return {ANGLES: ()} if extras.is_rotated else {}


def add_extras(edit: HeadEditor, columns: ir.Value, extras: Extras) -> dict[str, ir.Value]:
    """Splits [N, candidates, columns] into the outputs."""
    if not extras.points:
        return {ANGLES: edit.column(columns, 0)} if extras.is_rotated else {MASK_WEIGHTS: columns}
    points = edit.reshape(columns, 0, 0, extras.points, extras.point_values)
    results = {KEYPOINTS: edit.slice(points, 3, 0, 2)}
    if extras.point_values == 3:
        results[KEYPOINT_SCORES] = edit.column(points, 2, axis=3)
    return results


def expected_extras(columns: Array, extras: Extras) -> Arrays:
    """Does in NumPy what `add_extras` does."""
    if not extras.points:
        return {ANGLES: columns[..., 0]} if extras.is_rotated else {MASK_WEIGHTS: columns}
    points = columns.reshape(*columns.shape[:2], extras.points, extras.point_values)
    scores = {KEYPOINT_SCORES: points[..., 2]} if extras.point_values == 3 else {}
    return {KEYPOINTS: points[..., :2]} | scores
