"""The compatibility checker accepts additions, and names each kind of break."""

import enum
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, make_dataclass
from typing import NamedTuple

import click
import pytest

from tests.released import compatibility, surface
from tests.released.json_output import key_types


def assert_found(breaks, expected):
    """`expected` is a part of one break's sentence, or None if the change is harmless."""
    breaks = list(breaks)
    if expected is None:
        assert breaks == []
    else:
        assert any(expected in sentence for sentence in breaks), breaks


@pytest.mark.parametrize(
    ("released", "current", "expected"),
    [
        (lambda a, b=1: 0, lambda a, b=1: 0, None),
        (lambda a: 0, lambda a, b=1, *, c=2: 0, None),
        (lambda a: 0, lambda a=1: 0, None),
        (lambda *, a, b: 0, lambda b, a: 0, None),
        (lambda a, /: 0, lambda renamed, /: 0, None),
        (lambda a, _private=1: 0, lambda a: 0, None),
        (lambda *items: 0, lambda *things, flag=False: 0, None),
        (lambda a=len: 0, lambda a=max: 0, None),
        (lambda a, b: 0, lambda a: 0, "b was removed"),
        (lambda a: 0, lambda renamed: 0, "a was removed"),
        (lambda a: 0, lambda a, /: 0, "a was removed"),
        (lambda a, b: 0, lambda b, a: 0, "a is no longer at position 0"),
        (lambda a, b=1: 0, lambda a, new=0, b=1: 0, "b is no longer at position 1"),
        (lambda a, b=1: 0, lambda a, _private=0, b=1: 0, "b is no longer at position 1"),
        (lambda a, b=1: 0, lambda a, *, b=1: 0, "b is no longer at position 1"),
        (lambda a=1: 0, lambda a: 0, "a is now required"),
        (lambda a=None: 0, lambda a: 0, "a is now required"),
        (lambda a: 0, lambda a, *, b: 0, "new argument b is required"),
        (lambda a: 0, lambda a, _private: 0, "new argument _private is required"),
        (lambda a=1: 0, lambda a=2: 0, "the default of a was 1, and is 2"),
        (lambda a=1: 0, lambda a=True: 0, "the default of a"),
        (lambda a=(): 0, lambda a=None: 0, "the default of a"),
        (lambda **sizes: 0, lambda: 0, "**sizes was removed"),
        (lambda *items: 0, lambda first=0, *items: 0, "*items starts at another position"),
    ],
)
def test_functions(released, current, expected):
    assert_found(compatibility.name_breaks(surface.describe(released), surface.describe(current)), expected)


def class_breaks(released, current):
    return compatibility.name_breaks(surface.describe_class(released), surface.describe_class(current))


def interface(*, without=None, **changes):
    members = {
        "__module__": __name__,
        "__annotations__": {"location": str},
        "step": None,
        "read": abstractmethod(lambda self, name: 0),
        "close": lambda self: 0,
        "parse": staticmethod(lambda text: 0),
        "__enter__": lambda self: 0,
        "_helper": lambda self: 0,
    }
    members.pop(without, None)
    return type(ABC)("Reader", (ABC,), members | changes)


@pytest.mark.parametrize(
    ("current", "expected"),
    [
        (interface(), None),
        (interface(extra=lambda self: 0), None),
        (interface(without="_helper"), None),
        (interface(read=lambda self, name: 0), None),
        (interface(parse=classmethod(lambda cls, text: 0)), None),
        (type(ABC)("Derived", (interface(),), {"__module__": __name__}), None),
        (interface(without="close"), "close was removed"),
        (interface(without="__enter__"), "__enter__ was removed"),
        (interface(without="__annotations__"), "location was removed"),
        (interface(extra=abstractmethod(lambda self: 0)), "extra is newly abstract"),
        (interface(close=abstractmethod(lambda self: 0)), "close is newly abstract"),
        (interface(close=lambda self, force: 0), "close: new argument force is required"),
        (interface(close=property(lambda self: 0)), "close: changed from method to attribute"),
        (interface(parse=lambda self, text: 0), "parse: changed from class method to method"),
        (interface(step=0), "step: the default was None, and is 0"),
        (interface(step=property(lambda self: None)), "step: can no longer be set"),
        (interface(location=property(lambda self: "")), "location: can no longer be set"),
        (interface(__init__=lambda self, path: None), "new argument path is required"),
    ],
)
def test_interfaces(current, expected):
    assert_found(class_breaks(interface(), current), expected)


def test_an_attribute_that_the_constructor_sets():
    class Released:
        def __init__(self):
            self.value = 0

    class Current:
        def __init__(self):
            self._value = 0

    assert_found(class_breaks(Released, Current), "value was removed")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (["step", "state", ("source", str, field(default=""))], None),
        (["state", "step"], "the fields were"),
        (["step"], "state was removed"),
    ],
)
def test_dataclasses(fields, expected):
    released = make_dataclass("Result", ["step", "state"])
    assert_found(class_breaks(released, make_dataclass("Result", fields)), expected)


def test_a_default_that_a_factory_makes():
    @dataclass
    class Released:
        notes: dict = field(default_factory=dict)

    @dataclass
    class Current:
        notes: list = field(default_factory=list)

    assert_found(class_breaks(Released, Current), "the default of notes was {}, and is []")


def test_a_tuple_cannot_grow_or_become_a_dataclass():
    class Released(NamedTuple):
        shape: tuple

    class Longer(NamedTuple):
        shape: tuple
        dtype: str = ""

    dataclass_instead = make_dataclass("Tensor", ["shape"])
    assert_found(class_breaks(Released, Longer), "the fields were")
    assert_found(class_breaks(Released, dataclass_instead), "no longer derives from tuple")
    assert_found(class_breaks(dataclass_instead, Released), "no longer a dataclass")


@pytest.mark.parametrize(
    ("base", "expected"), [(FileNotFoundError, None), (ValueError, "no longer derives from OSError")]
)
def test_errors(base, expected):
    assert_found(class_breaks(type("Failure", (OSError,), {}), type("Failure", (base,), {})), expected)


@pytest.mark.parametrize(("values", "expected"), [({"A": 1, "B": 2}, None), ({"A": 2}, "A was 1"), ({"B": 1}, "gone")])
def test_enums(values, expected):
    assert_found(class_breaks(enum.Enum("Mode", {"A": 1}), enum.Enum("Mode", values)), expected)


def test_names_and_constants():
    constant = surface.describe("latest.txt")
    assert_found(compatibility.name_breaks(constant, constant), None)
    assert_found(compatibility.name_breaks(constant, None), "was removed")
    assert_found(compatibility.name_breaks(constant, surface.describe("newest.txt")), "was 'latest.txt'")
    assert_found(compatibility.name_breaks(constant, surface.describe(lambda: 0)), "from constant to function")


def command(*more, flags=("--to", "-t"), **changes):
    settings = {"default": "a", "type": click.Choice(["a", "b"]), "envvar": "TO"} | changes
    parameters = [click.Argument(["path"]), click.Option(flags, **settings), *more]
    return surface.describe_command(click.Command("convert", params=parameters))


@pytest.mark.parametrize(
    ("current", "expected"),
    [
        (command(click.Option(["--like"]), click.Argument(["other"], required=False)), None),
        (command(type=click.Choice(["a", "b", "c"])), None),
        (command(type=str), None),
        (None, "was removed"),
        (command(flags=["--to"]), "-t: was removed"),
        (command(default="b"), "--to: the default was a, and is b"),
        (command(required=True), "--to: is now required"),
        (command(type=click.Choice(["a"])), "--to: now accepts only"),
        (command(envvar=None), "--to: no longer reads TO"),
        (command(is_flag=True, type=None, default=False), "--to: took 1 values, and takes 0"),
        (command(click.Option(["--like"], required=True)), "--like: is new, and required"),
        (command(click.Argument(["other"])), "argument 1: is new, and required"),
    ],
)
def test_commands(current, expected):
    assert_found(compatibility.command_breaks(command(), current), expected)


def test_a_flag_that_could_be_repeated():
    released = command(click.Option(["--ignore"], multiple=True))
    current = command(click.Option(["--ignore"]))
    assert_found(compatibility.command_breaks(released, current), "can no longer be repeated")


@pytest.mark.parametrize(
    ("status", "printed", "expected"),
    [
        (0, {"note": "text", "runs": [{"seconds": 1.5, "new": 0}], "new": 0}, None),
        (0, {"runs": [{"seconds": 1}]}, "/note is gone"),
        (0, {"note": None, "runs": [{}]}, "/runs[]/seconds is gone"),
        (0, {"note": None, "runs": [{"seconds": "1"}]}, "from number to string"),
        (0, {"note": None, "runs": [{"seconds": None}]}, "from number to null"),
        (1, {"note": None, "runs": [{"seconds": 1}]}, "the exit status was 0, and is 1"),
    ],
)
def test_json_keys(status, printed, expected):
    released = {"status": 0, "keys": key_types({"note": None, "runs": [{"seconds": 1}, {"seconds": None}]})}
    assert_found(compatibility.output_breaks(released, {"status": status, "keys": key_types(printed)}), expected)
