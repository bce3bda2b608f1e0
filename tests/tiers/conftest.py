from functools import cache

import pytest

from tests.support.tiny import save, tiny_model


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    """Gives the folder of a family's tiny checkpoint."""
    return cache(lambda kind, seed=0: save(tiny_model(kind, seed), tmp_path_factory.mktemp(kind)))
