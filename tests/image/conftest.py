import os

import pytest


@pytest.fixture(autouse=True)
def built_images():
    if "TEST_IMAGE_DOCKER" not in os.environ:
        pytest.skip("`make test-image` builds the images and runs these")
