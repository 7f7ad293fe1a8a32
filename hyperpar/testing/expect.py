"""Comparisons for the conformance suite. Unlike `assert`, they survive `python -O`."""

import reprlib
from collections.abc import Callable
from typing import Any

from hyperpar.errors import HyperparError


def expect_equal(what: str, found: Any, expected: Any) -> None:
    """Raises `AssertionError` unless the two values are equal and of one type. `what` names them in the message."""
    if type(found) is not type(expected) or found != expected:
        raise AssertionError(f"{what}: expected {reprlib.repr(expected)}, found {reprlib.repr(found)}")


def expect_error(what: str, action: Callable[[], object], mentions: str = "") -> None:
    """Raises `AssertionError` unless `action` raises a `HyperparError` whose message contains `mentions`."""
    try:
        action()
    except HyperparError as error:
        if mentions not in str(error):
            raise AssertionError(f"{what}: expected an error that mentions {mentions!r}, found: {error}") from error
    else:
        raise AssertionError(f"{what}: expected a HyperparError, but the call succeeded")
