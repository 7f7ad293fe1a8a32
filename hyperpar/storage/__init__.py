"""Where checkpoints are kept."""

import os

from hyperpar.errors import InvalidValueError
from hyperpar.storage.base import Location, RangeReader, Storage
from hyperpar.storage.local import LocalStorage
from hyperpar.storage.urls import collapsed_scheme, hide_secrets, scheme

__all__ = ["Location", "RangeReader", "Storage", "open_storage"]


def open_storage(location: Location) -> Storage:
    if isinstance(location, Storage):
        return location
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        found = repr(location) if isinstance(location, str) else f"a {type(location).__name__}"
        raise InvalidValueError(f"expected the path of a checkpoint as the first argument, found {found}")
    text = os.fsdecode(location)
    if text.startswith(("file://", "local://")):
        path = text.partition("://")[2]
        return open_storage(path.removeprefix("localhost") if path.startswith("localhost/") else path)
    if scheme(text):
        return _open_url(text)
    if protocol := collapsed_scheme(text):
        url = hide_secrets(f"{protocol}://{text.partition(f'{protocol}:/')[2].lstrip('/')}")
        raise InvalidValueError(
            f"this path has a directory called '{protocol}:', so it looks like the URL {url} after pathlib or os.path "
            "changed it; pass the URL as a string"
        )
    return LocalStorage(text)


def _open_url(url: str) -> Storage:
    from hyperpar.storage.drivers import is_s3
    from hyperpar.storage.generic import GenericStorage
    from hyperpar.storage.s3 import S3Storage

    if "?" in url:
        raise InvalidValueError(
            f"expected the URL of a directory, found one with a query: {hide_secrets(url)}; "
            "give tokens and options in fsspec's configuration"
        )
    return S3Storage(url) if is_s3(url) else GenericStorage(url)
