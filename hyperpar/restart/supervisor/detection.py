"""Finds the framework that a script imports, by reading it and the modules beside it."""

import ast
import sys
from collections.abc import Iterable
from importlib.machinery import PathFinder
from pathlib import Path

from hyperpar.platform.registry import backends, is_installed

_MAX_FILES = 200


def import_root(kind: str, target: str) -> Path:
    """What Python puts first on the script's path."""
    return Path(target).resolve().parent if kind == "script" else Path.cwd()


def framework_of(kind: str, target: str) -> str | None:
    """The nearest imports decide. None if they name several frameworks, or there are none."""
    installed = {own.modules[0]: name for name, own in backends().items() if name != "numpy" and is_installed(own)}
    root = str(import_root(kind, target))
    files = [target] if kind == "script" else _files_of(f"{target}.__main__", [root, *sys.path])
    seen = set(files)
    while files and len(seen) <= _MAX_FILES:
        trees = list(filter(None, map(_parsed, files)))
        everywhere = _imported(node for tree in trees for node in ast.walk(tree))
        for names in (_imported(node for tree in trees for node in tree.body), everywhere):
            if found := {installed[top] for name in names if (top := name.partition(".")[0]) in installed}:
                return found.pop() if len(found) == 1 else None
        files = sorted({file for name in everywhere for file in _files_of(name, [root])} - seen)
        seen.update(files)
    return None


def _imported(nodes: Iterable[ast.AST]) -> set[str]:
    names: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names.update(f"{node.module}.{alias.name}" for alias in node.names)
    return names


def _files_of(module: str, path: list[str]) -> list[str]:
    """Of the module and the packages around it, as far as they exist. Nothing is imported."""
    files = []
    for name in module.split("."):
        if (spec := PathFinder.find_spec(name, path)) is None:
            break
        files += [spec.origin] if spec.origin else []
        path = list(spec.submodule_search_locations or ())
    return files


def _parsed(file: str) -> ast.Module | None:
    try:
        return ast.parse(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None
