"""`op_suite` has a case for every op, and every back end runs it."""

import importlib
import inspect
import pkgutil
from dataclasses import fields

import pytest

from tests.support import op_suite
from tests.support.op_coverage import COVERED
from whimbrel import backends
from whimbrel.ops.backend import OpFamilies

BACKENDS = {info.name for info in pkgutil.iter_modules(backends.__path__)} - {"reference"}


def test_every_op_has_a_case():
    ops = {
        f"{family.name}.{name}"
        for family in fields(OpFamilies)
        for name, _ in inspect.getmembers(family.type, inspect.isfunction)
        if not name.startswith("_")
    }
    assert ops == COVERED


@pytest.mark.parametrize("name", sorted(BACKENDS))
def test_every_back_end_runs_the_cases(name):
    module = importlib.import_module(f"tests.backends.{name}.test_ops")
    assert issubclass(module.TestAgainstTheReference, op_suite.Suite)
