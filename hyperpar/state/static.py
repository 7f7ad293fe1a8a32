"""Values that are built into an object, such as a pytree's static fields. A load can only compare them."""

from collections.abc import Mapping, Sequence
from typing import Any

from xxhash import xxh3_64_hexdigest

from hyperpar.metadata import Container
from hyperpar.state.names import NamePredicate, some_names

_LONGEST_TEXT = 60

Containers = Mapping[str, Sequence[Container]]


def static_texts(values: Mapping[str, Any]) -> dict[str, str]:
    """What a checkpoint records of each value: its text, which is shortened if it is long."""
    texts = {}
    for name, value in values.items():
        text = ascii(value)
        if len(text) > _LONGEST_TEXT:
            text = f"{text[:_LONGEST_TEXT]}... ({xxh3_64_hexdigest(text.encode())[:8]})"
        texts[name] = text
    return texts


def notes_on_static(own: Containers, stored: Containers, ignore: NamePredicate) -> list[str]:
    """A note on the static values that differ from those of the run that saved, if any do."""
    differences = []
    for place, containers in own.items():
        for container, stored_container in zip(containers, stored.get(place, ()), strict=False):
            for key, text in container.static.items():
                name = f"{place}.{key}" if place else key
                stored_text = stored_container.static.get(key, text)
                if stored_text != text and not ignore(name):
                    differences.append(f"{name} is {text} here and was {stored_text}")
    if not differences:
        return []
    return [
        f"{some_names(differences, limit=10)}: static data is not restored. If training changes it, make it a leaf of "
        "its object; otherwise build the object with the saved value, or accept the difference with ignore="
    ]
