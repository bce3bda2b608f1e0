from functools import cache
from typing import NamedTuple

import pytest

from tests.support.tiny import save, tiny_model


class Pair(NamedTuple):
    """A tiny model before and after training, with the folders that transformers saved."""

    old: object
    new: object
    old_folder: object
    new_folder: object


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    @cache
    def pair(family="qwen2", **sizes):
        models = [tiny_model(family, seed, **sizes) for seed in (0, 1)]
        return Pair(*models, *(save(each, tmp_path_factory.mktemp(family)) for each in models))

    return pair
