"""What skl2onnx exports by default that no request or reply can carry, or few hosts can run."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx
from onnx import ModelProto, TensorProto

from enginesmith.doctor.graph.outline import Node, Outline

# It changes case just as en_US does, and needs no language pack.
PORTABLE_LOCALE = "C.UTF-8"
_ENGLISH = (b"", b"en_US.UTF-8", b"en_US.utf8")


@dataclass(frozen=True)
class ZipMap:
    node: Node
    classes: list[str]
    # Without it, the scores are a single row.
    has_batch: bool


def find_zipmaps(outline: Outline) -> dict[str, ZipMap]:
    """By the output that each one makes."""
    found = {}
    for value in outline.model.graph.output:
        node = outline.producers.get(value.name)
        for _ in outline.nodes:  # A graph with a cycle must not hang this.
            if node is None or node.op != "Identity":
                break
            node = outline.producers.get(node.input(0))
        if node and node.op == "ZipMap" and node.proto in outline.model.graph.node:
            keys = node.attribute("classlabels_strings") or node.attribute("classlabels_int64s")
            if isinstance(keys, list):
                names = [k.decode(errors="replace") if type(k) is bytes else str(k) for k in keys]
                scores = outline.shape(node.input(0))
                found[value.name] = ZipMap(node, names, scores is None or len(scores) != 1)
    return found


def remove_zipmaps(model: ModelProto, zipmaps: Mapping[str, ZipMap]) -> None:
    """A ZipMap only pairs each column of its input with a class."""
    made = {zipmap.node.proto.output[0] for zipmap in zipmaps.values()}
    for node in model.graph.node:
        if made.intersection(node.output):
            node.op_type, node.domain = "Identity", ""
            del node.attribute[:]
    for value in model.graph.output:
        if zipmap := zipmaps.get(value.name):
            shape = [*[None] * zipmap.has_batch, len(zipmap.classes)]
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(TensorProto.FLOAT, shape))
    for value in model.graph.value_info:
        if value.type.HasField("sequence_type"):
            value.ClearField("type")
    if made and all(one.domain not in ("", "ai.onnx") for one in model.opset_import):
        model.opset_import.add(domain="", version=13)


def english_normalizers(outline: Outline) -> list[Node]:
    """ONNX Runtime takes en_US where a node names no locale."""
    return [
        node
        for node in outline.written_nodes()
        if node.op == "StringNormalizer"
        and node.parent is None
        and node.attribute("locale", b"") in _ENGLISH
    ]


def use_portable_locale(model: ModelProto, normalizers: list[Node]) -> None:
    for node in (model.graph.node[one.index] for one in normalizers):
        kept = [one for one in node.attribute if one.name != "locale"]
        del node.attribute[:]
        node.attribute.extend([*kept, onnx.helper.make_attribute("locale", PORTABLE_LOCALE)])
