"""Shows a reply of /infer on the terminal, and saves its pictures with their objects."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ImageOps

from enginesmith.cli.drawing import draw_objects, seen_keypoints
from enginesmith.cli.exits import mistake
from enginesmith.cli.report import describe_tensor
from enginesmith.cli.terminal import err, say, show_table
from enginesmith.core.tensors import DTYPES
from enginesmith.tasks.detection.run_lengths import mask_area
from enginesmith.tasks.pictures.formats import MissingDecoder, open_picture

Detections = list[list[Mapping[str, Any]]]

_SHOWN_VALUES = 64


def show_reply(reply: Mapping[str, Any], files: list[str]) -> None:
    for name, tensor in reply["outputs"].items():
        say(describe_tensor({"name": name, **tensor}), "bold")
        if "classes" in tensor:
            lists = list(_class_lists(tensor["classes"], ()))
            titles = files if len(files) == len(lists) else [title for title, _ in lists]
            rows = [
                ("" if rank else title, one["index"], f"{float(one['score']):.4g}", one["label"])
                for title, (_, classes) in zip(titles, lists, strict=True)
                for rank, one in enumerate(classes)
            ]
            score = "SHARE" if tensor["score"] == "softmax" else "SCORE"
            show_table(("ROW", "INDEX", score, "LABEL"), rows)
        else:
            for line in _lines(tensor, is_pipelines=reply["backend"] == "python"):
                say(line)
    if "detections" in reply:
        _show_detections(reply["detections"], files)
    timing = reply["timing"]
    say(
        f"{reply['model']}:{reply['version']} on {reply['backend']}, profile {reply['profile']}: "
        f"{timing['queue_ms']:g} ms queued, {timing['compute_ms']:g} ms computing",
        "dim",
        err,
    )


def show_result(reply: Mapping[str, Any]) -> None:
    """Shows one result of a stream, on one line if it is short."""
    parts = (f"{name}: {' '.join(_lines(one, True))}" for name, one in reply["outputs"].items())
    say("  ".join(parts))


def _lines(tensor: Mapping[str, Any], is_pipelines: bool) -> list[str]:
    """Writes a tensor's values. A pipeline's text is its answer, so none of it is left out."""
    array = np.array(tensor["data"], DTYPES[tensor["datatype"].replace("BF16", "FP32")])
    if is_pipelines and array.dtype.hasobject:
        return list(array.flat)
    return np.array2string(array, precision=5, threshold=_SHOWN_VALUES).splitlines()


def _class_lists(nested: list[Any], place: tuple[int, ...]) -> Iterator[tuple[str, list[Any]]]:
    if nested and isinstance(nested[0], list):
        for index, inner in enumerate(nested):
            yield from _class_lists(inner, (*place, index))
    else:
        yield ",".join(map(str, place)), nested


def _show_detections(detections: Detections, files: list[str]) -> None:
    titles = files if len(files) == len(detections) else map(str, range(len(detections)))
    extras = next((_extras(one) for found in detections for one in found), {})
    rows: list[tuple[object, ...]] = []
    for title, found in zip(titles, detections, strict=True):
        for rank, one in enumerate(found):
            box = " ".join(f"{side:.0f}" for side in one["box"])
            cells = (one["index"], f"{one['score']:.3f}", box, *_extras(one).values(), one["label"])
            rows.append(("" if rank else title, *cells))
        rows += [] if found else [(title, None, None, "nothing found", *[None] * len(extras), None)]
    show_table(("PICTURE", "INDEX", "SCORE", "X0 Y0 X1 Y1", *extras, "LABEL"), rows)


def _extras(one: Mapping[str, Any]) -> dict[str, str]:
    """Sums up an object's mask, key points or angle, under its column's heading."""
    if "mask" in one:
        return {"MASK": f"{mask_area(one['mask'])} pixels"}
    if "keypoints" in one:
        return {"KEY POINTS": f"{len(seen_keypoints(one))} of {len(one['keypoints'])} seen"}
    return {"ANGLE": f"{math.degrees(one['angle']):.1f} degrees"} if "angle" in one else {}


def draw_boxes(files: list[tuple[str, bytes]], detections: Detections, folder: Path) -> None:
    if len(files) != len(detections) or any(name.lower().endswith(".npy") for name, _ in files):
        raise mistake("--draw needs picture files as the only inputs.")
    folder.mkdir(parents=True, exist_ok=True)
    for number, ((name, content), found) in enumerate(zip(files, detections, strict=True), 1):
        try:
            picture = ImageOps.exif_transpose(open_picture(content)).convert("RGB")
        except MissingDecoder as error:
            raise mistake(f"{name} {error}.") from None
        draw_objects(picture, found)
        # Numbered, as pictures from two folders may have one name.
        picture.save(path := folder / f"{number}-{Path(name).stem}.png")
        say(f"Wrote {path}", "dim", err)
