"""Finds fsspec's driver for a URL, and sets it up for this process."""

import asyncio
import os
import threading
from functools import cache
from typing import Any

import fsspec

from hyperpar.errors import InvalidValueError, StorageError
from hyperpar.storage.threads import MAX_REQUESTS, Transfers
from hyperpar.storage.urls import hide_secrets, scheme

S3_SCHEMES = ("s3", "s3a")
# Collecting a driver in a forked child would close connections that its parent still uses.
_kept: dict[int, Any] = {}


def driver_class(url: str) -> Any:
    protocol = scheme(url)
    try:
        return fsspec.get_filesystem_class(protocol)
    except ValueError:
        raise InvalidValueError(
            f"cannot open {hide_secrets(url)}: no fsspec driver is installed for {protocol}://. "
            "Use a path, or a URL such as s3://bucket/run"
        ) from None
    except ImportError as error:
        remedy = "Install the extra hyperpar[s3]" if protocol in S3_SCHEMES else error
        raise StorageError(
            f"cannot open {hide_secrets(url)}: the driver for {protocol}:// is missing. {remedy}"
        ) from None


def connect(url: str) -> tuple[Any, str]:
    """The driver, which fsspec caches, and the URL as the driver spells it."""
    options: dict[str, Any] = {}
    direct = url.startswith(f"{scheme(url)}://") and "::" not in url
    if direct and driver_class(url).async_impl:
        options["loop"] = _event_loop(os.getpid())
    if s3 := is_s3(url):
        configured: dict[str, Any] = {}
        for name in S3_SCHEMES:
            configured |= fsspec.config.conf.get(name, {}).get("config_kwargs", {})
        # One attempt in botocore and one in s3fs, or their retries would multiply ours.
        once = {"retries": {"total_max_attempts": 1}}
        options["config_kwargs"] = {"max_pool_connections": 2 * MAX_REQUESTS} | configured | once
    driver, path = fsspec.core.url_to_fs(url, **options)
    if s3:
        driver.retries = 1
    if direct and driver.async_impl:
        _kept[id(driver)] = driver
    return driver, path


def is_s3(url: str) -> bool:
    return url.partition("://")[0] in S3_SCHEMES


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """On fsspec's own loop, name look-ups and TLS set-up fail once the interpreter starts to exit."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(Transfers())
    threading.Thread(target=loop.run_forever, name=f"hyperpar-io-{process}", daemon=True).start()
    return loop
