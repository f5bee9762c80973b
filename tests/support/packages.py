"""Packages of the dev extra, imported late: GPU hosts collect all tests without them."""

import importlib

from tests.support import missing


def require(module):
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        missing(f"{module} is not installed")
