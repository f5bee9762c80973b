"""Runs the `main` of the module that it is given, for `processes.spawn`."""

import importlib
import sys

from enginesmith.system.imports import quick_imports

if __name__ == "__main__":
    with quick_imports():
        module = importlib.import_module(sys.argv[1])
    module.main()
