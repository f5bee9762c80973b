"""Real processes, databases and small models for the tests."""

import os

import pytest


def missing(reason):
    """Skip on a developer's machine; in CI, where everything is installed, fail."""
    (pytest.fail if os.environ.get("CI", "").lower() == "true" else pytest.skip)(reason)
