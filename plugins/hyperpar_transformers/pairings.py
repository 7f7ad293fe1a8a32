"""The value that the plugin's parts pass between them.

A *key* is what a bare model's `state_dict` calls a tensor. A *stored key* is what its files call one.
"""

from typing import Any, NamedTuple

INDEX = "*"
"""Stands for the position in a list of stored tensors, such as an expert's number."""


class Pairing(NamedTuple):
    """Some tensors of a model, and the stored ones that they are made of."""

    keys: tuple[str, ...]
    stored_keys: tuple[str, ...]
    operations: tuple[Any, ...] = ()
    """transformers' own, in the order in which a load applies them."""
