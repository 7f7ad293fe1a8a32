"""Opens what DeepSpeed's `save_checkpoint` and `ds_to_universal` write."""

from collections.abc import Sequence
from functools import partial

from hyperpar.errors import DamagedError, UnsupportedFormatError
from hyperpar.formats.deepspeed.contents import read_contents
from hyperpar.formats.deepspeed.lone_files import as_lone_file, open_lone_file
from hyperpar.formats.deepspeed.tag_files import POINTERS, SCRIPTS, TagFiles, pointed_at
from hyperpar.formats.deepspeed.views import RunReader, run_reader
from hyperpar.formats.huggingface.reading import has_weights_of_its_own
from hyperpar.formats.reader import Reader
from hyperpar.formats.unread import unread_entries
from hyperpar.storage import Storage

TRAINER_STATE = "trainer_state.json"
"""A directory that has this is a step of transformers' Trainer, whose own format reads DeepSpeed's part of it."""


def open_deepspeed(storage: Storage, file: str | None) -> Reader | None:
    """Opens a tag's own directory, the tag that a directory's `latest` names, or one file of a tag."""
    if file is not None:
        return open_lone_file(storage, file)
    names = storage.names()
    if TRAINER_STATE in names:
        return None
    tag = TagFiles(storage, names)
    if tag.is_checkpoint:
        return _open_given_tag(tag)
    if has_weights_of_its_own(names):  # such as the output of zero_to_fp32
        return None
    for pointer in POINTERS:
        name = pointed_at(storage, names, pointer)
        if name is None:
            continue
        inner = TagFiles.within(storage, name)
        if inner.is_checkpoint:
            unread = unread_entries(names, {name, *POINTERS, *SCRIPTS})
            return open_tag(inner, needs_optimizer=True, unread=unread).main_view
    return None


def open_tag(
    tag: TagFiles, *, needs_optimizer: bool, unread: Sequence[str] = (), notes: Sequence[str] = ()
) -> RunReader:
    """Opens a tag's own directory.

    Args:
        tag: The directory.
        needs_optimizer: Whether it is damaged if all the optimizer's files are gone, though the weights are whole.
        unread: What the caller leaves out.
        notes: What else the user should know.
    """
    contents = read_contents(tag, needs_optimizer)
    unread = [*unread_entries(tag.names, tag.read), *unread]
    return run_reader(tag, contents, unread, notes, partial(as_lone_file, tag))


def _open_given_tag(tag: TagFiles) -> Reader:
    """A directory with one file of weights has always opened as that file, whatever else is wrong with it."""
    try:
        return open_tag(tag, needs_optimizer=False).main_view
    except (DamagedError, UnsupportedFormatError) as error:
        lone = None if tag.is_universal else as_lone_file(tag, notes=[str(error)])
        if lone is None:
            raise
        return lone
