"""The child of a pipeline's build. It imports the file, and sends what it finds."""

import os
import traceback
from pathlib import Path

from enginesmith.pipeline.source import Unusable, load_source
from enginesmith.system.children import Parent
from enginesmith.system.memory_cap import cap_memory


def main() -> None:
    parent = Parent(tuple[Path, dict[str, int], int])
    path, uses, memory_bytes = parent.task
    os.chdir(path.parent)
    cap_memory(memory_bytes)
    try:
        parent.send((load_source(path, uses).pipeline, None))
    except Unusable as unusable:
        if unusable.__cause__:
            traceback.print_exception(unusable.__cause__)
        parent.send((None, unusable.finding))
