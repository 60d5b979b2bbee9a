import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def old_objects_frozen():
    """Each conversion of a file ends in a full collection, which would walk all that pytest and earlier tests hold."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)
