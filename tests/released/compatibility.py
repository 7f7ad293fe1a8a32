"""Finds the changes between two descriptions that would break a program written against the older one.

Additions are welcome, as long as such a program need not know of them. Each function yields a sentence for each break.
"""

from typing import NamedTuple

POSITIONAL = ("positional_only", "positional_or_keyword")
BY_KEYWORD = ("positional_or_keyword", "keyword_only")
VARIADIC = {"var_positional": "*", "var_keyword": "**"}


class Parameter(NamedTuple):
    name: str
    kind: str
    default: str | None = None


def parameter_breaks(released, current):
    released = [Parameter(*entry) for entry in released]
    current = [Parameter(*entry) for entry in current]
    positional = [parameter for parameter in current if parameter.kind in POSITIONAL]
    by_keyword = {parameter.name: parameter for parameter in current if parameter.kind in BY_KEYWORD}
    matched = set()

    for position, old in enumerate(released):
        if old.name.startswith("_"):
            continue
        if old.kind in VARIADIC:
            if not any(parameter.kind == old.kind for parameter in current):
                yield f"{VARIADIC[old.kind]}{old.name} was removed"
            elif old.kind == "var_positional" and len(positional) != position:
                yield f"*{old.name} starts at another position"
            continue

        at_position = positional[position] if position < len(positional) else None
        new = at_position if old.kind == "positional_only" else by_keyword.get(old.name)
        if new is None:
            yield f"argument {old.name} was removed"
            continue
        matched.add(new.name)
        if old.kind in POSITIONAL and new != at_position:
            yield f"argument {old.name} is no longer at position {position}"
        if old.default is not None and new.default is None:
            yield f"argument {old.name} is now required"
        elif old.default is not None and new.default != old.default:
            yield f"the default of {old.name} was {old.default}, and is {new.default}"

    for new in current:
        if new.name not in matched and new.kind not in VARIADIC and new.default is None:
            yield f"new argument {new.name} is required"


def member_breaks(released, current):
    # A class method can still be called on an instance.
    became_class_method = released["kind"] == "method" and current["kind"] == "class method"
    if current["kind"] != released["kind"] and not became_class_method:
        yield f"changed from {released['kind']} to {current['kind']}"
        return
    if "parameters" in released:
        yield from parameter_breaks(released["parameters"], current["parameters"])
    if "default" in released and current.get("default") != released["default"]:
        yield f"the default was {released['default']}, and is {current.get('default', 'gone')}"
    is_read_only = current.get("settable") is False
    if is_read_only and (released.get("settable") or "default" in released):
        yield "can no longer be set"


def class_breaks(released, current):
    if "parameters" in released and "parameters" in current:
        yield from parameter_breaks(released["parameters"], current["parameters"])
    for base in released["bases"]:
        if base not in current["bases"]:
            yield f"no longer derives from {base}"
    for name in current["abstract"]:
        if name not in released["abstract"]:
            yield f"{name} is newly abstract"
    if released["is_dataclass"] and not current["is_dataclass"]:
        yield "is no longer a dataclass"

    # Programs unpack a tuple, so it cannot even grow.
    fields = current["fields"] if released["is_tuple"] else current["fields"][: len(released["fields"])]
    if fields != released["fields"]:
        yield f"the fields were {released['fields']}, and are {current['fields']}"

    for name, member in released["members"].items():
        if name not in current["members"]:
            yield f"{name} was removed"
            continue
        for sentence in member_breaks(member, current["members"][name]):
            yield f"{name}: {sentence}"
        # A subclass sets an interface's attributes, which it cannot do to a property.
        is_declared = released["abstract"] and member == {"kind": "attribute"}
        if is_declared and current["members"][name].get("settable") is False:
            yield f"{name}: can no longer be set"


def name_breaks(released, current):
    """Compares two results of `surface.describe`. `current` is None for a name that is gone."""
    if current is None:
        yield "was removed"
    elif released["kind"] == "object":
        return
    elif current["kind"] != released["kind"]:
        yield f"changed from {released['kind']} to {current['kind']}"
    elif released["kind"] == "function":
        yield from parameter_breaks(released["parameters"], current["parameters"])
    elif released["kind"] == "class":
        yield from class_breaks(released, current)
    elif released["kind"] == "enum":
        for name, value in released["values"].items():
            if current["values"].get(name) != value:
                yield f"{name} was {value}, and is {current['values'].get(name, 'gone')}"
    elif current["value"] != released["value"]:
        yield f"was {released['value']}, and is {current['value']}"


def command_parameter_breaks(released, current):
    if current is None:
        yield "was removed"
        return
    if current["values"] != released["values"]:
        yield f"took {released['values']} values, and takes {current['values']}"
    if current["required"] and not released["required"]:
        yield "is now required"
    if released["multiple"] and not current["multiple"]:
        yield "can no longer be repeated"
    if current["default"] != released["default"]:
        yield f"the default was {released['default']}, and is {current['default']}"
    if released["variable"] not in (None, current["variable"]):
        yield f"no longer reads {released['variable']}"
    accepts_the_same = released["choices"] and set(released["choices"]) <= set(current["choices"])
    if current["choices"] and not accepts_the_same:
        yield f"now accepts only {current['choices']}"


def command_breaks(released, current):
    """Compares two results of `surface.describe_command`. `current` is None for a command that is gone."""
    if current is None:
        yield "was removed"
        return
    old_parameters = _labelled_parameters(released)
    new_parameters = _labelled_parameters(current)
    for label, old in old_parameters.items():
        for sentence in command_parameter_breaks(old, new_parameters.get(label)):
            yield f"{label}: {sentence}"
    for label, new in new_parameters.items():
        if label not in old_parameters and new["required"]:
            yield f"{label}: is new, and required"


def _labelled_parameters(command):
    arguments = {f"argument {position}": argument for position, argument in enumerate(command["arguments"])}
    return arguments | command["options"]


def output_breaks(released, current):
    """Compares two descriptions of what a command printed with `--json`."""
    if current["status"] != released["status"]:
        yield f"the exit status was {released['status']}, and is {current['status']}"
    for path, type_name in released["keys"].items():
        if path not in current["keys"]:
            yield f"{path} is gone"
        elif type_name not in (None, current["keys"][path]):
            yield f"{path} changed from {type_name} to {current['keys'][path] or 'null'}"
