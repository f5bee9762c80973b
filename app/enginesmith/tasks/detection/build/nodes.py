"""Appends the nodes of a detector's head to its graph. Each table is [N, rows, columns]."""

from typing import Any

import numpy as np
import onnx_ir as ir

from enginesmith.doctor.graph.editing import Editor, Type

PREFIX = "detection_head/"


class HeadEditor(Editor):
    """Numbers its nodes and constants. A stored engine is refitted by those names."""

    _count = 0

    def insert(self, node: ir.Node, name: str | None = None) -> ir.Node:
        self._count += 1
        return super().insert(node, name or f"{PREFIX}{self._count}_{node.op_type}")

    def const(self, data: Any, dtype: Type | None = None, name: str | None = None) -> ir.Value:
        tensor = ir.tensor(np.array(data, dtype.numpy() if dtype else None))
        return self.insert(ir.node("Constant", [], {"value": tensor}), name).outputs[0]

    def column(self, table: ir.Value, index: int, axis: int = 2) -> ir.Value:
        return self.op("Gather", table, self.const(index, Type.INT64), axis=axis)

    def columns(self, table: ir.Value, start: int, end: int) -> ir.Value:
        return self.slice(table, 2, start, end)
