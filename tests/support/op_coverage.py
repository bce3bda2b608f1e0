"""Keeps track of the ops that the cases of `op_suite` run."""

from contextlib import ExitStack
from functools import wraps
from unittest.mock import patch

COVERED = set()
"""The ops that some case names, as "family.op"."""


def covers(*names):
    """Declare the ops that a test runs on its fixture `ops`. It fails if it does not call one."""
    COVERED.update(names)

    def decorate(test):
        @wraps(test)
        def checked(self, ops, **parameters):
            with ExitStack() as stack:
                spies = {name: stack.enter_context(_spy(ops, name)) for name in names}
                test(self, ops, **parameters)
            assert [name for name, spy in spies.items() if not spy.called] == []

        return checked

    return decorate


def _spy(ops, name):
    family, op = name.split(".")
    return patch.object(getattr(ops, family), op, wraps=getattr(getattr(ops, family), op))
