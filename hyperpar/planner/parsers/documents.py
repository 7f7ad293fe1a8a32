"""Config files as people save them, and typed access to what is in them."""

import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from hyperpar.errors import InvalidValueError
from hyperpar.planner.model import Model

MAX_LAYERS = 10_000
_MAX_SIZE = 1 << 32
_MAX_LENIENT_BYTES = 256 << 10  # the lenient JSON parser is slow
_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


class MissingSize(InvalidValueError):
    pass


@dataclass(frozen=True)
class Unknown:
    """A value that the file does not settle. It is an error only if it is needed."""

    reason: str
    may_be_absent: bool = False


@dataclass(frozen=True)
class Config:
    model: Model
    settings: Mapping[str, Any] = field(default_factory=dict)
    """What the file says of the run."""
    defaulted: Mapping[str, Any] = field(default_factory=dict)
    """What was assumed of the model."""
    format: str = ""
    notes: tuple[str, ...] = ()
    """What the file asks for, or may, that the figures do not reflect."""


class Section:
    """A table of a config. Getters take a key and its synonyms; without a `default`, one of them must be there."""

    def __init__(
        self, values: Mapping[str, Any], file: str, path: str = "", remedy: str = "pass --set {key}=VALUE"
    ) -> None:
        self.values, self.file, self.path, self._remedy = values, file, path, remedy
        self.defaulted: dict[str, Any] = {}
        self.notes: list[str] = []

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def section(self, *keys: str) -> "Section":
        """Empty if it is absent."""
        values = self.values.get(keys[0])
        if values is not None and not isinstance(values, Mapping):
            raise self.invalid(keys[0], "a table")
        inner = self.beside(values or {}, f"{self.path}{keys[0]}.")
        return inner.section(*keys[1:]) if keys[1:] else inner

    def beside(self, values: Mapping[str, Any], path: str | None = None) -> "Section":
        """Other values, reported as part of the same file."""
        other = Section(values, self.file, self.path if path is None else path, self._remedy)
        other.defaulted, other.notes = self.defaulted, self.notes
        return other

    def size(self, *keys: str, default: Any = ..., least: int = 1) -> Any:
        return self._get(keys, default, lambda value: _integer(value, least), f"a whole number, {least} or more")

    def layer_count(self, *keys: str) -> int:
        count: int = self.size(*keys)
        if count > MAX_LAYERS:
            raise InvalidValueError(f"{self.file} has {count} layers, and the limit is {MAX_LAYERS}")
        return count

    def sizes(self, *keys: str, default: Any = ..., least: int = 0) -> Any:
        """A number, or lists of them, as tuples."""

        def convert(value: Any, depth: int = 0) -> Any:
            if isinstance(value, str) and "," in value:
                value = value.strip("[]() ").rstrip(",").split(",")
            if isinstance(value, list | tuple) and value and depth < 2:
                return tuple(convert(item, depth + 1) for item in value)
            return _integer(value, least)

        return self._get(keys, default, convert, "whole numbers")

    def listed(self, *keys: str) -> tuple[int, ...]:
        """A flat list, which may be absent, empty or one number."""
        key = next((key for key in keys if key in self), None)
        found = () if key is None or self.values[key] == [] else self.sizes(key)
        found = found if isinstance(found, tuple) else (found,)
        if key is not None and not all(isinstance(item, int) for item in found):
            raise self.invalid(key, "a list of whole numbers")
        return found

    def number(self, *keys: str, default: Any = ...) -> Any:
        return self._get(keys, default, _number, "a number")

    def flag(self, *keys: str, default: Any = ...) -> Any:
        return self._get(keys, default, lambda value: bool((_FALSE + _TRUE).index(_word(value)) // 4), "true or false")

    def text(self, *keys: str, default: Any = ...) -> Any:
        return self._get(keys, default, lambda value: _clean(value).strip(), "text")

    def choice(self, key: str, choices: tuple[str, ...], default: str | None) -> Any:
        """In lower case."""
        return self._get((key,), default, lambda value: choices[choices.index(_word(value))], " or ".join(choices))

    def has_norm_bias(self, default: str | None) -> bool:
        return bool(self.choice("normalization", ("layernorm", "rmsnorm"), default) == "layernorm")

    def note_unmodelled(self, *keys: str, unless: tuple[str, ...] = ()) -> None:
        """For keys that change the cost in ways the formulas lack. `unless` adds to the values that turn them off."""
        for key in keys:
            if key in self and str(self.values[key]).strip().lower() not in ("", "none", *_FALSE, *unless):
                self.notes.append(f"{self.path}{key} is not modelled")

    def invalid(self, key: str, expected: str) -> InvalidValueError:
        return InvalidValueError(
            f"{self.file}: {self.path}{key} is {self.values.get(key)!r:.60}, expected {expected}; "
            f"correct it, or {self._advice(key)}"
        )

    def _get(self, keys: tuple[str, ...], default: Any, convert: Callable[[Any], Any], expected: str) -> Any:
        key = next((key for key in keys if key in self), None)
        if key is None and default is ...:
            raise MissingSize(f"{self.file} has no {self.path}{keys[0]}; {self._advice(keys[0])}")
        if key is None:
            if default is not None:
                self.defaulted[self.path + keys[0]] = default
            return default
        if isinstance(value := self.values[key], Unknown):
            raise InvalidValueError(f"{self.file}: {self.path}{key} {value.reason}; {self._advice(key)}")
        try:
            return convert(value)
        except (TypeError, ValueError, OverflowError):
            raise self.invalid(key, expected) from None

    def _advice(self, key: str) -> str:
        return self._remedy.format(key=self.path + key)


@dataclass(frozen=True)
class Parser:
    name: str
    recognises: Callable[[Section], bool]
    parse: Callable[[Section, Section], Config]
    """Takes the file's top table (for a script, its flags), and the flags of the launch script, if one was given."""


def parse_json(text: str, path: str) -> Any:
    try:
        try:
            return json.loads(text, object_pairs_hook=_table)
        except ValueError:
            if len(text) > _MAX_LENIENT_BYTES:
                raise
            import json5

            return json5.loads(re.sub(r"(?m)^\s*#.*", "", text), object_pairs_hook=_table)
    except (ValueError, RecursionError) as error:
        raise InvalidValueError(f"{path} is not valid JSON: {str(error).replace('<string>:', 'line ')}") from None


def parse_yaml(text: str, path: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            own = [(key.value, value.value) for key, value in node.value if isinstance(value, yaml.ScalarNode)]
            unsettled = {key: value for key, value in _table(own).items() if isinstance(value, Unknown)}
            if len(node.value) > MAX_LAYERS:
                raise ValueError("a table has too many keys")
            return super().construct_mapping(node, deep) | unsettled

    try:
        return yaml.load(text, Loader)
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise InvalidValueError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


def tables_in(section: Section, depth: int = 0) -> Iterator[Section]:
    """The section, and every table within it."""
    yield section
    for key, value in section.values.items() if depth < 16 else ():
        items = enumerate(value) if isinstance(value, list) else [(None, value)]
        for index, item in items:
            if isinstance(item, Mapping):
                path = f"{section.path}{key}." + ("" if index is None else f"{index}.")
                yield from tables_in(section.beside(item, path), depth + 1)


def _table(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        is_repeated = key in table and table[key] != value
        table[key] = Unknown(f"is given twice, as {table[key]!r:.30} and {value!r:.30}") if is_repeated else value
    return table


def _clean(value: Any) -> str:
    if isinstance(value, list | Mapping):
        raise TypeError
    return unicodedata.normalize("NFKC", str(value))


def _word(value: Any) -> str:
    return _clean(value).strip().lower().removesuffix(".0")


def _number(value: Any) -> float:
    if isinstance(value, bool) or not 0 <= (number := float(_clean(value))) < math.inf:
        raise ValueError
    return number


def _integer(value: Any, least: int) -> int:
    text = _clean(value).strip()
    if isinstance(value, bool) or re.fullmatch(r"\d+\.\d{3}", text) or (number := float(text)) % 1:
        raise ValueError  # 4.000 is four, or four thousand
    if not least <= number <= _MAX_SIZE:
        raise ValueError
    return int(number)
