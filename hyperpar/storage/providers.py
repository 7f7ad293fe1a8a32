"""What a plugin declares about a kind of storage."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hyperpar.errors import InvalidValueError
from hyperpar.storage.base import Storage
from hyperpar.storage.urls import is_scheme

PATH_SCHEME = "file"
"""The scheme of a plain path."""
ANY_SCHEME = "*"
"""Stands for every URL whose scheme no provider names."""


@dataclass(frozen=True)
class StorageProvider:
    """Says which URLs a kind of storage serves, and how to open one. The `hyperpar_storages` hook returns these.

    Of the providers that name a URL's scheme, the first in pluggy's order opens it. hyperpar's own come last, so a
    plugin may take over `s3`.

    Args:
        schemes: The schemes served, each without its `://`. `file` also stands for plain paths. `*` stands for every
            URL whose scheme no provider names.
        open: Takes a whole URL, or for `file` a plain path, and returns the `Storage` for it. It is called often and
            in every process, so it should not connect to anything. It raises `InvalidValueError` for a bad URL.

    Raises:
        InvalidValueError: `schemes` is not a sequence of schemes, or `open` cannot be called.

    Examples:
        This provider makes `scratch://run` stand for a directory on a local disk.

        >>> from hyperpar.storage import StorageProvider, open_storage
        >>> def open_scratch(url):
        ...     return open_storage("/scratch/" + url.removeprefix("scratch://"))
        >>> provider = StorageProvider(schemes=["scratch"], open=open_scratch)
        >>> provider.open("scratch://run").location
        '/scratch/run'
    """

    schemes: Sequence[str]
    open: Callable[[str], Storage]

    def __post_init__(self) -> None:
        if not isinstance(self.schemes, list | tuple) or not self.schemes:
            raise InvalidValueError(f"expected schemes to be a list such as ['vault'], found {self.schemes!r}")
        for scheme in self.schemes:
            is_valid = isinstance(scheme, str) and (scheme == ANY_SCHEME or is_scheme(scheme))
            if not is_valid:
                raise InvalidValueError(
                    f"expected a scheme of two or more characters and no '://', such as 'vault', found {scheme!r}"
                )
        if not callable(self.open):
            raise InvalidValueError(f"expected open to be a function that takes a URL, found {self.open!r}")
        object.__setattr__(self, "schemes", tuple(self.schemes))
