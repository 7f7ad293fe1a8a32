"""Names what a checkpoint's directory holds beside the files that its format reads."""

import re
from collections.abc import Collection, Iterable

# The files that go with a model's weights: its config, its tokenizer, and its own code.
ASSET = re.compile(
    r"(\w+_)?config\.json|(\w+_)?tokenizer[\w.]*|(special_tokens_map|added_tokens|normalizer|tekken)\.json"
    r"|(modeling|configuration|tokenization|(\w+_)?processing)_\w+\.py|bpe\.codes"
    r"|vocab[\w-]*\.\w+|merges\.txt|chat_template\.\w+|[\w.]+\.(model|tiktoken|spm)"
)
DOCUMENT = re.compile(r"(README|LICEN[CS]E|NOTICE).*|.*\.md", re.IGNORECASE)


def unread_entries(names: Iterable[str], read: Collection[str], folder: str = "") -> list[str]:
    """The entries of a directory for `Metadata.unread`. Assets, documents and hidden files hold no state of a run.

    Args:
        names: The directory's listing.
        read: Those of its entries that the format reads.
        folder: The directory's path within the checkpoint, if it is not the checkpoint itself.
    """
    prefix = f"{folder}/" if folder else ""
    return [prefix + name for name in names if name not in read and _may_hold_state(name)]


def _may_hold_state(name: str) -> bool:
    return not (name.startswith(".") or ASSET.fullmatch(name) or DOCUMENT.fullmatch(name))
