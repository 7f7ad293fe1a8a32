"""Finds the config and tokenizer files that a conversion carries along."""

import os

from hyperpar.errors import NotFoundError
from hyperpar.formats.huggingface.assets import read_assets
from hyperpar.storage import open_storage


def find_assets(
    source: str | os.PathLike[str], opened_at: str, given: str | os.PathLike[str] | None
) -> dict[str, bytes]:
    """If the source is a run, `opened_at` is its step, whose own files win."""
    storage = open_storage(source if given is None else given)
    assets = read_assets(storage)
    if given is not None and not assets:
        raise NotFoundError(f"there are no config or tokenizer files in {storage.location}")
    if given is None and opened_at.startswith(f"{storage.location}/"):
        step = opened_at.removeprefix(f"{storage.location}/")
        if storage.child(step).kind() == "file":  # the step's one file of weights
            step = step.rpartition("/")[0]
        assets |= read_assets(storage.child(step)) if step else {}
    return assets
