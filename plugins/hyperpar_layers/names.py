"""Takes dotted names apart. A *module* here is any name that has tensors directly under it."""

from collections.abc import Iterable, Iterator


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def last_part(name: str) -> str:
    return name.rpartition(".")[2]


def child_of(parent: str, key: str) -> str:
    return f"{parent}.{key}" if parent and key else parent or key


def below(parent: str, name: str) -> str:
    """The rest of a name that lies within `parent`."""
    return name.removeprefix(parent).removeprefix(".")


def endings(name: str) -> Iterator[str]:
    """The name, and what is left as its first parts are taken off, one by one."""
    while name:
        yield name
        name = name.partition(".")[2]


def enclosing_modules(modules: Iterable[str]) -> set[str]:
    """The names that have any of these modules within them."""
    enclosing: set[str] = set()
    for module in modules:
        while module:
            module = parent_of(module)
            enclosing.add(module)
    return enclosing


def some_names(names: list[str]) -> str:
    shown = ", ".join(names[:3])
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more"
