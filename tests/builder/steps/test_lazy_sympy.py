"""A build's child does not wait for SymPy, and whatever does need it still gets it."""

import subprocess
import sys

PROGRAM = """
import sys
from enginesmith.builder.steps.lazy_sympy import defer_sympy

defer_sympy()
import onnx_ir
import enginesmith.doctor.proofs.row_flow

shape = onnx_ir.Shape(["max(n, 3) + 1", 4])
assert "sympy.core" not in sys.modules
assert [shape[0].evaluate({"n": n}) for n in (2, 7)] == [4, 8]
"""


def test_sympy_is_imported_at_its_first_use():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
