from unittest.mock import Mock

import pytest

from whimbrel.core.errors import RequestError
from whimbrel.engine.driver import Driver


def test_a_refusal_does_not_revive_a_request_that_was_given_up():
    refused, given_up = (Mock(request=Mock(id=id), finish_reason=None) for id in range(2))
    driver = Driver(Mock(busy=False, add=Mock(side_effect=[RequestError("no"), None])))
    with driver.running([refused]), pytest.raises(RequestError), driver.running([given_up]):
        pass
    driver.engine.add.assert_called_once_with(refused.request)
