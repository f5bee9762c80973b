"""Runs the `main` of the module that it is given, for `processes.spawn`."""

import gc
import importlib
import sys

if __name__ == "__main__":
    # Imports make little garbage, and collections would be a sixth of their time.
    gc.disable()
    module = importlib.import_module(sys.argv[1])
    gc.freeze()
    gc.enable()
    module.main()
