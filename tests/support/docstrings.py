"""Finds what a Google-style docstring leaves out. Each function yields a phrase for each omission."""

import ast
import inspect
import re
import textwrap
from functools import cached_property
from itertools import pairwise
from typing import NoReturn

NO_RESULT = (None, "None", NoReturn, "NoReturn")
ENTRY = re.compile(r"\*{0,2}(\w+)(?: \(.*?\))?:\s*\S")


def section(docstring, title):
    """The text under a heading such as `Args:`, without its indentation."""
    match = re.search(rf"^{title}:\n((?: +.*\n?|\n)*)", docstring, re.MULTILINE)
    return textwrap.dedent(match[1]).strip() if match else ""


def entries(docstring, title):
    """The names that a section explains. An entry's further lines are indented."""
    blocks = re.split(r"\n(?=\S)", section(docstring, title))
    return {match[1] for match in map(ENTRY.match, blocks) if match}


def argument_names(function):
    names = inspect.signature(function).parameters
    return [name for name in names if name not in ("self", "cls") and not name.startswith("_")]


def argument_omissions(names, documented):
    missing = [name for name in names if name not in documented]
    if missing:
        yield f"`Args:` lacks {', '.join(missing)}"


def example_omissions(docstring):
    example = section(docstring, "Examples")
    if example and ">>>" not in example:
        yield "`Examples:` is not a doctest, so nothing runs it"


def function_omissions(function, docstring):
    if not docstring:
        yield "no docstring"
    signature = inspect.signature(function)
    documented = entries(docstring, "Args")
    yield from argument_omissions(argument_names(function), documented)
    unknown = sorted(documented - signature.parameters.keys())
    if unknown:
        yield f"`Args:` has {', '.join(unknown)}, which it does not take"
    has_result = signature.return_annotation not in NO_RESULT
    if has_result and not section(docstring, "(?:Returns|Yields)"):
        yield "no `Returns:`"
    yield from example_omissions(docstring)


def fields_with_docstrings(cls):
    """The fields that have a string right below them, which the API reference shows beside each."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
    names = set()
    for statement, following in pairwise(definition.body):
        is_text = isinstance(following, ast.Expr) and isinstance(getattr(following.value, "value", None), str)
        if isinstance(statement, ast.AnnAssign) and is_text:
            names.add(statement.target.id)
    return names


def own_docstring(cls):
    """Dataclasses and named tuples make up a docstring from their signature, so this looks at the source."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
    return ast.get_docstring(definition) or ""


def constructor_omissions(cls, owners):
    documented = set()
    for owner in owners:
        docstring = own_docstring(owner)
        documented |= entries(docstring, "Args") | entries(docstring, "Attributes") | fields_with_docstrings(owner)
    documented |= entries(inspect.getdoc(cls.__init__) or "", "Args")
    has_own_constructor = inspect.isfunction(cls.__init__) or hasattr(cls, "__match_args__")
    if has_own_constructor:
        yield from argument_omissions(argument_names(cls), documented)


def member_omissions(cls, name):
    """A method that overrides another may rely on that one's docstring."""
    member = inspect.getattr_static(cls, name)
    docstring = inspect.getdoc(getattr(cls, name)) or ""
    function = getattr(member, "__func__", member)
    if inspect.isfunction(function):
        yield from function_omissions(function, docstring)
    elif isinstance(member, property | cached_property) and not docstring:
        yield "no docstring"


def omissions(name, value, *, is_constructed=True):
    """Yields a line for each omission of a function, or of a class and its public members."""
    if not inspect.isclass(value):
        for phrase in function_omissions(value, inspect.getdoc(value) or ""):
            yield f"{name}: {phrase}"
        return

    package = value.__module__.partition(".")[0]
    owners = [owner for owner in value.__mro__ if owner.__module__.partition(".")[0] == package]
    phrases = [] if own_docstring(value) else ["no docstring"]
    if is_constructed:
        phrases += constructor_omissions(value, owners)
    phrases += example_omissions(own_docstring(value))
    for phrase in phrases:
        yield f"{name}: {phrase}"

    members = {member for owner in owners for member in vars(owner)}
    for member in sorted(members):
        if member == "__call__" or not member.startswith("_"):
            for phrase in member_omissions(value, member):
                yield f"{name}.{member}: {phrase}"
