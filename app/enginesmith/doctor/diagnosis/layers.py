"""How a runtime's message speaks of the graph: by names, or by the kind of a layer."""

import re

from enginesmith.doctor.graph.outline import Outline

# TensorRT's own names for layers: a fused range, and what its parser adds.
_MADE_UP = re.compile(r"\{ForeignNode\[.*?\]\}|ONNXTRT_\w+")
_WORD = re.compile(r"""[^\s,()\[\]{}'"]*[^\s,()\[\]{}'":.]""")
# Words of messages that name no node, and the operators that they can come from.
_OPERATORS = {
    "IRecurrenceLayer": ("Loop", "Scan"),
    "newNodeOrder": ("Loop",),
    "ConditionalOutputLayer": ("If",),
    "op->input_size()": ("If",),
    "Attention operation": ("Attention",),
    "Dilated Deconv": ("ConvTranspose",),
    "ITopKLayer": ("TopK", "ArgMax", "ArgMin", "Hardmax"),
    "Unsupported reduction type": ("ScatterElements",),
    # All that RTX before 1.7 says of an int8 convolution.
    "CHECK(dtype == myelinTypeFloat": ("Conv",),
}


def operators_behind(text: str) -> set[str]:
    return {op for words, ops in _OPERATORS.items() if words in text for op in ops}


def without_names(text: str, outline: Outline) -> str:
    """A node called /cyclegan/Conv must not be read as a complaint about a cycle."""
    nodes = [*outline.nodes, *outline.written_nodes()]
    names = {name for n in nodes for name in (n.label, *n.proto.input, *n.proto.output)}

    def unless_a_name(word: re.Match[str]) -> str:
        # TensorRT numbers the layers that it makes from one node. A plain word may be its own.
        is_name = names & {word[0], re.sub(r"_\d+$", "", word[0])}
        return "" if is_name and not word[0].isalnum() else word[0]

    return _WORD.sub(unless_a_name, _MADE_UP.sub("", text))
