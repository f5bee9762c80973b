"""Puts off the import of SymPy, which would be a quarter of a small build's CPU time.

onnx-ir imports it for arithmetic on the names of dimensions, which no build asks for.
"""

import importlib
import importlib.util
import sys
from functools import partial
from types import ModuleType
from typing import Any

# As onnx-ir is imported, it puts these in a table, and does not call them.
_LISTED_FUNCTIONS = ("Max", "Min", "Mod", "floor", "sqrt")


def defer_sympy() -> None:
    """Installs a stand-in for the module, which imports the real one at its first use."""
    stand_in = ModuleType("sympy")

    def real(name: str) -> Any:
        if sys.modules.get("sympy") is stand_in:
            del sys.modules["sympy"]
        return getattr(importlib.import_module("sympy"), name)

    def call(name: str, *arguments: Any) -> Any:
        return real(name)(*arguments)

    vars(stand_in).update({name: partial(call, name) for name in _LISTED_FUNCTIONS})
    vars(stand_in).update(__getattr__=real, __spec__=importlib.util.find_spec("sympy"))
    sys.modules.setdefault("sympy", stand_in)
