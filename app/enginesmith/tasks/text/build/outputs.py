"""Chooses the output of a graph that serves a text task."""

from onnx import ValueInfoProto

from enginesmith.core.fixes import advise, joined, offer
from enginesmith.core.tensors import DTYPES, Shape, is_float
from enginesmith.doctor.diagnosis.boundary import declared_inputs, output_types
from enginesmith.doctor.graph.outline import Outline, shape_of
from enginesmith.doctor.refusal import Refusal, listed, refusal
from enginesmith.tasks.text.build.fit import task_mismatch
from enginesmith.tasks.text.options import TokenTask
from enginesmith.tasks.text.spec import OWN_VECTORS, SENTENCE_OUTPUT

_USUAL_OUTPUTS = ("last_hidden_state", "token_embeddings", "logits")
# By task: the ranks of an output that can serve it, the best first, and what that is in words.
_NEEDS: dict[TokenTask, tuple[tuple[int, ...], str]] = {
    "embed": ((3, 2), "hidden states of [batch, tokens, width], or vectors of [batch, width]"),
    "rerank": ((2, 1), "scores of [batch, classes]"),
    "classify": ((2, 1), "scores of [batch, classes]"),
    "entities": ((3,), "scores of [batch, tokens, classes]"),
}
# A head has fewer nodes in a row than this.
_LONGEST_HEAD = 32


class Outputs:
    def __init__(self, outline: Outline, task: TokenTask) -> None:
        self._outline, self._task = outline, task
        types = output_types(outline)
        self._shapes: dict[str, Shape] = {
            value.name: outline.shape(value.name) or shape_of(value.type) or ()
            for value in outline.model.graph.output
            if is_float(DTYPES[types[value.name] or "FP32"])
        }
        ranks, _ = _NEEDS[task]
        self._of_rank = [name for rank in ranks for name in self._shapes if self.rank(name) == rank]
        vectors = {"pooler_output", *OWN_VECTORS, *_USUAL_OUTPUTS[:2]}
        others = {"logits"} if task == "embed" else vectors
        self._fitting = [name for name in self._of_rank if name not in others]

    def rank(self, name: str) -> int:
        return len(self._shapes[name])

    def choose(self, stated: str | None, must_pool: bool) -> str:
        """Returns the output that the model's own library would take, or raises Refusal."""
        if stated is not None:
            if stated not in self._of_rank:
                raise self._mismatch(f", which text_output '{stated[:80]}' is not")
            return stated
        usual = self.usual(must_pool)
        if must_pool and (projected := self.projection_of(usual)):
            raise refusal(
                "task_mismatch",
                f"The option pooling would pool '{usual}', and skip the layers that make "
                f"'{projected}' of it. Those vectors would be wrong.",
                joined("Drop pooling.", advise("To skip them, add {}.", text_output=usual)),
            )
        own = [] if must_pool else self.own_vectors()
        if len(own) > 1:
            message = f"Any of {listed(own)} could be the model's embedding."
            raise refusal("task_unclear", message, advise("Name it, as in {}.", text_output=own[0]))
        return own[0] if own else usual

    def usual(self, must_pool: bool) -> str:
        """Returns the first output of a fitting shape, or one with a usual name."""
        if not self._fitting:
            raise self._mismatch("")
        names = _USUAL_OUTPUTS if must_pool else (SENTENCE_OUTPUT, *_USUAL_OUTPUTS)
        return next((name for name in names if name in self._fitting), self._fitting[0])

    def own_vectors(self) -> list[str]:
        """Lists the outputs in which an embedder has pooled its tokens by itself.

        BERT's pooler is not one. It reads the first token, and was trained for another purpose.
        """
        if self._task != "embed":
            return []
        lengths = {_last_axis_name(value) for value in declared_inputs(self._outline.model)}
        vectors = [
            value.name
            for value in self._outline.model.graph.output
            if value.name in self._fitting
            and self.rank(value.name) == 2
            and self._shapes[value.name][1] != 1
            and _last_axis_name(value) not in lengths - {""}
        ]
        known = [name for name in OWN_VECTORS if name in vectors]
        named = [name for name in vectors if "embed" in name.lower()]
        return known[:1] or named or [name for name in vectors if self.place_read(name) != 0]

    def hidden_states(self) -> str | None:
        usual = self.usual(must_pool=True)
        return usual if self.rank(usual) == 3 else None

    def projection_of(self, states: str) -> str | None:
        """Finds an embedding that the graph makes of `states` with further weights."""
        outline = self._outline
        computed = outline.downstream(value.name for value in declared_inputs(outline.model))
        while (node := outline.producers.get(states)) and node.op in ("Identity", "Cast"):
            states = node.input(0)
        after = outline.downstream([states])
        projected = outline.downstream(
            node.proto.output[0]
            for node in outline.nodes
            if ("MatMul" in node.op or "Gemm" in node.op)
            and node.input(0) in after
            and node.input(1) not in computed
        )
        found = (name for name in self.own_vectors() if "embed" in name.lower())
        return next((name for name in found if name in projected), None)

    def place_read(self, name: str) -> int | None:
        """Returns the one place in a row from which an output is made: 0 or, for the last, -1."""
        outline = self._outline
        for _ in range(_LONGEST_HEAD):
            node = outline.producers.get(name)
            if node is None or node.op.startswith(("Reduce", "GatherND", "GatherElements")):
                return None
            if node.op in ("Gather", "Slice"):
                is_gather = node.op == "Gather"
                axes = [node.integer("axis", 0)] if is_gather else outline.integers(node.input(3))
                places = outline.integers(node.input(1))
                return places[0] if axes == [1] and places in ([0], [-1]) else None
            name = next((one for one in node.proto.input if one not in outline.constants), "")
        return None

    def _mismatch(self, remark: str) -> Refusal:
        shown = list(self._shapes.items())[:8]
        has = ", ".join(f"'{name}' {list(shape)}" for name, shape in shown) or "no floats"
        problem = f"needs {_NEEDS[self._task][1]}{remark}. The model gives {has}"
        if self._task == "entities" or len(self._shapes.get("logits", ())) != 3:
            return task_mismatch(self._task, problem)
        return refusal(
            "task_mismatch",
            f"task={self._task} {problem}. So it scores each token, and not the whole text.",
            joined(
                offer("If it finds names in a text, use {}.", task="entities"),
                advise("For its tensors alone, use {} and no tokenizer.", task="none"),
            ),
        )


def _last_axis_name(value: ValueInfoProto) -> str:
    dims = value.type.tensor_type.shape.dim
    return str(dims[-1].dim_param) if dims else ""
