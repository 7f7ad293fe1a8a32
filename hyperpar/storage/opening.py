"""Finds the storage for a path or a URL, among those that the plugins declare."""

import os

from hyperpar.errors import InvalidValueError, StorageError
from hyperpar.hooks.calling import Declaration
from hyperpar.hooks.plugins import declarations
from hyperpar.storage import urls
from hyperpar.storage.base import Location, Storage
from hyperpar.storage.providers import ANY_SCHEME, PATH_SCHEME, StorageProvider


def open_storage(location: Location) -> Storage:
    """Opens the directory at a path or a URL. It need not exist, and nothing is read or created.

    Args:
        location: A path, a URL as a string, or a `Storage`, which is returned as it is.

    Returns:
        The storage, from the provider that serves the location's scheme.

    Raises:
        InvalidValueError: The location is empty, has a query, has a scheme that nothing serves, or is a URL that
            `pathlib` has changed.
        StorageError: The package that the scheme needs is not installed, or its plugin is faulty.

    Examples:
        >>> from hyperpar.storage import open_storage
        >>> storage = open_storage("notes")
        >>> storage.make()
        >>> storage.publish("greeting", b"hello, world")
        >>> storage.names()
        ['greeting']
        >>> bytes(storage.open("greeting").read(7, 5))
        b'world'
    """
    if isinstance(location, Storage):
        return location
    text = _as_text(location)
    if "\0" in text:
        raise InvalidValueError(
            f"expected a path or a URL, found text with a null character: {urls.hide_secrets(text)!r}"
        )
    if urls.is_file_url(text):
        return open_storage(urls.path_of_file_url(text))
    if urls.is_url(text):
        _refuse_query(text)
        # For a chain such as `simplecache::s3://bucket`, this is `simplecache::s3`, which only fsspec understands.
        scheme = text.partition("://")[0]
        return _open_with_provider(text, scheme)
    _refuse_collapsed_url(text)
    return _open_with_provider(text, PATH_SCHEME)


def _as_text(location: object) -> str:
    if isinstance(location, str | os.PathLike) and os.fspath(location):
        return os.fsdecode(location)
    found = repr(location) if isinstance(location, str) else f"a {type(location).__name__}"
    raise InvalidValueError(f"expected the path of a checkpoint as the first argument, found {found}")


def _refuse_query(url: str) -> None:
    """A file's URL is its directory's and then its name, so a query would end up in the middle."""
    if "?" in url:
        raise InvalidValueError(
            f"expected the URL of a directory, found one with a query: {urls.hide_secrets(url)}; "
            "give tokens and options in fsspec's configuration"
        )


def _refuse_collapsed_url(path: str) -> None:
    """Saving to `Path("s3://bucket")` would otherwise succeed, into a local directory called `s3:`."""
    collapsed = urls.find_collapsed_url(path)
    if collapsed is not None and _is_served(collapsed.scheme):
        raise InvalidValueError(
            f"this path has a directory called '{collapsed.scheme}:', so it looks like the URL "
            f"{urls.hide_secrets(collapsed.url)} after pathlib or os.path changed it; pass the URL as a string"
        )


def _is_served(scheme: str) -> bool:
    if _find_provider(scheme) is not None:
        return True
    from fsspec import available_protocols

    return scheme in available_protocols()


def _find_provider(scheme: str) -> Declaration[StorageProvider] | None:
    for declaration in declarations("hyperpar_storages", StorageProvider):
        if scheme in declaration.item.schemes:
            return declaration
    return None


def _open_with_provider(text: str, scheme: str) -> Storage:
    declaration = _find_provider(scheme)
    if declaration is None and scheme != PATH_SCHEME:
        declaration = _find_provider(ANY_SCHEME)
    if declaration is None:
        raise InvalidValueError(
            f"cannot open {urls.hide_secrets(text)}: no plugin serves {scheme}://. "
            "Run `hyperpar doctor` to see which plugins are installed"
        )
    storage = declaration.item.open(text)
    fault = _find_fault(storage)
    if fault is not None:
        raise StorageError(f"cannot open {urls.hide_secrets(text)}: the plugin {declaration.plugin!r} {fault}")
    return storage


def _find_fault(storage: object) -> str | None:
    """What is wrong with the result of a provider's `open`, if anything."""
    if not isinstance(storage, Storage):
        return f"must return a hyperpar.storage.Storage, but returned a {type(storage).__name__}"
    if not isinstance(getattr(storage, "location", None), str):
        return "must set its storage's `location` to a string"
    # Some formats open the location of a storage that is not remote as a path, and would write to the wrong place.
    if urls.is_url(storage.location) and not storage.remote:
        return "must set `remote = True` on a storage whose location is a URL"
    return None
