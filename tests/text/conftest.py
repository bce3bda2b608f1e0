import pytest

from tests.support import toy
from tests.text.test_strict import MARKERS, Model


@pytest.fixture(scope="module", params=["tokens", "spelled out"])
def model(request, tmp_path_factory):
    special = MARKERS.split() if request.param == "tokens" else []
    return Model(toy.actor(tmp_path_factory.mktemp("model"), [], special=special))
