"""Imports a pipeline's file, and says what is wrong with it."""

import ast
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from enginesmith.core.findings import Finding
from enginesmith.core.pipelines import Declaration, Pipeline

_MODULE = "pipeline"
_DEFINITION = "Define it as: async def infer(inputs, models)"
_MESSAGE_CHARACTERS = 500


class Unusable(Exception):
    """The file cannot serve as a pipeline."""

    def __init__(self, code: str, message: str, fix: str, detail: str | None = None) -> None:
        super().__init__(f"{message} {fix}")
        self.finding = Finding("error", code, message, fix, detail=detail)


@dataclass(frozen=True)
class Source:
    path: Path
    infer: Callable[[Any, Any], Any]
    pipeline: Pipeline


def load_source(path: Path, uses: dict[str, int]) -> Source:
    """Runs the file's top level. Raises Unusable."""
    if b"\0" in (code := path.read_bytes()):
        message = "The file has null bytes, as one in UTF-16 does."
        raise Unusable("pipeline_syntax", message, "Save it as UTF-8.")
    sys.path.insert(0, str(path.parent))
    module = sys.modules[_MODULE] = ModuleType(_MODULE)
    module.__file__ = str(path)
    try:
        tree = ast.parse(code, path)
        exec(compile(tree, path, "exec", dont_inherit=True), vars(module))
    except BaseException as error:
        raise _explain(error, path) from error
    for line, package in _sure_imports(tree):
        if package not in sys.modules and importlib.util.find_spec(package) is None:
            raise _missing_package(f"Line {line}", package)
    infer = _find_infer(module)
    inputs, outputs = _declared(module, "INPUTS"), _declared(module, "OUTPUTS")
    return Source(path, infer, Pipeline(uses, inspect.isasyncgenfunction(infer), inputs, outputs))


def describe_error(error: BaseException, path: Path) -> str:
    """Names an exception, with the last line of the pipeline's own files that it passed."""
    text = "".join(traceback.format_exception_only(error)).strip()[:_MESSAGE_CHARACTERS]
    return f"{_place(error, path)} raised {text.rstrip('.')}."


def _place(error: BaseException, path: Path) -> str:
    frames = traceback.walk_tb(error.__traceback__)
    places = [(Path(frame.f_code.co_filename), line) for frame, line in frames]
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        places.append((Path(error.filename), error.lineno))
    for file, line in reversed(places):
        if file.parent == path.parent:
            return f"Line {line}" if file == path else f"Line {line} of {file.name}"
    return "The file"


def _explain(error: BaseException, path: Path) -> Unusable:
    place = _place(error, path)
    if isinstance(error, SyntaxError):
        version = "{}.{}".format(*sys.version_info)
        message, line = f"{place} is not valid Python: {error.msg}.", (error.text or "").strip()
        fix = f"Mend it. The service runs Python {version}."
        return Unusable("pipeline_syntax", message, fix, line[:_MESSAGE_CHARACTERS] or None)
    if isinstance(error, ModuleNotFoundError) and error.name:
        return _missing_package(place, error.name)
    fix = "Mend the code that runs when the file is imported."
    if isinstance(error, FileNotFoundError):
        fix = "Upload the file as 'data', and open it as Path(__file__).with_name(NAME)."
    if isinstance(error, MemoryError):
        fix = "Load less, or raise ENGINESMITH_PIPELINE_MEMORY_MB."
    return Unusable("pipeline_import_failed", describe_error(error, path), fix)


def _missing_package(place: str, name: str) -> Unusable:
    return Unusable(
        "pipeline_package_missing",
        f"{place} imports '{name}', which the service's environment does not hold.",
        "Install it there, on every host. If it is a .py file of your own, upload it as 'data'.",
    )


def _sure_imports(node: ast.AST) -> Iterator[tuple[int, str]]:
    """Yields the line and the package of each import that no `if` or `try` guards.

    Those in functions have not run yet.
    """
    if isinstance(node, ast.Import):
        yield from ((node.lineno, alias.name.partition(".")[0]) for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
        yield node.lineno, node.module.partition(".")[0]
    elif not isinstance(node, ast.If | ast.Try | ast.With | ast.expr):
        for child in ast.iter_child_nodes(node):
            yield from _sure_imports(child)


def _find_infer(module: ModuleType) -> Callable[[Any, Any], Any]:
    infer: Any = getattr(module, "infer", None)
    if infer is None:
        raise Unusable("pipeline_interface", "The file has no function 'infer'.", _DEFINITION)
    if not (inspect.iscoroutinefunction(infer) or inspect.isasyncgenfunction(infer)):
        raise Unusable("pipeline_interface", "'infer' is not an async function.", _DEFINITION)
    try:
        inspect.signature(infer).bind(None, None)
    except TypeError:
        message = "'infer' cannot be called with two arguments."
        raise Unusable("pipeline_interface", message, _DEFINITION) from None
    return infer  # type: ignore[no-any-return]


def _declared(module: ModuleType, variable: str) -> dict[str, Declaration] | None:
    if (stated := getattr(module, variable, None)) is None:
        return None
    files = ' An input may also be "FILE" or "FILES".'
    fix = f'Write it like {variable} = {{"x": "FP32[-1,3]", "note": "BYTES?"}}.{files}'
    if not (isinstance(stated, dict) and all(isinstance(name, str) for name in stated)):
        raise Unusable("pipeline_interface", f"{variable} is not a dict of names.", fix)
    declared = {}
    for name, text in stated.items():
        try:
            declared[name] = Declaration.parse(str(text))
            if declared[name].holds_files and variable == "OUTPUTS":
                raise ValueError
        except ValueError:
            message = f"In {variable}, '{name[:80]}' is {text!r:.80}, which is no type."
            raise Unusable("pipeline_interface", message, fix) from None
    return declared
