"""Threads that share one engine."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from whimbrel.core.errors import RequestError
from whimbrel.frontend.driver import Driver

REFUSED = 13


class Engine:
    """Its requests never end."""

    def __init__(self):
        self.ids, self.stepping = set(), threading.Event()

    @property
    def busy(self):
        return bool(self.ids)

    def add(self, request, constraint):
        if request.id == REFUSED:
            raise RequestError("no")
        self.ids.add(request.id)

    def cancel(self, request_id):
        self.ids.discard(request_id)

    def step(self):
        self.stepping.set()
        return []


def answers(*ids):
    return [Mock(request=Mock(id=id), finish_reason=None) for id in ids]


def test_a_refusal_takes_back_the_rest_of_its_call():
    driver = Driver(Engine())
    with driver.running(answers(1)):
        with pytest.raises(RequestError), driver.running(answers(2, REFUSED, 3)):
            pass
        assert driver.engine.ids == {1}
    assert not driver.engine.ids


def test_a_refusal_reaches_its_own_thread_and_not_the_one_that_steps():
    driver, enough = Driver(Engine()), threading.Event()

    def innocent():
        with driver.running(answers(1)):
            driver.step_until(enough.is_set)

    with ThreadPoolExecutor() as pool:
        other = pool.submit(innocent)
        assert driver.engine.stepping.wait(60)
        try:
            with pytest.raises(RequestError), driver.running(answers(REFUSED)):
                driver.step_until(other.done)
        finally:
            enough.set()
        other.result()
