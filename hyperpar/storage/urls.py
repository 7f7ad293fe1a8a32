"""Tells URLs from paths, and keeps their secrets out of messages."""

import re
from urllib.parse import unquote

_SCHEME = r"[A-Za-z][A-Za-z0-9+._-]+"
_URL = re.compile(rf"(?:{_SCHEME}::)*({_SCHEME})://")
_COLLAPSED_URL = re.compile(rf"(?:^|/)({_SCHEME}):/")
_USER = re.compile(r"(?<=://)(?:[^/:\s]*:\S*|[^/\s]*)(?=@)")
_QUERY = re.compile(r"(://[^?\s]*\?)[^\s'\"]+")


def scheme(location: str) -> str | None:
    found = _URL.match(location)
    return found[1] if found else None


def collapsed_scheme(path: str) -> str | None:
    """`s3` for `s3:/bucket` and `/home/me/s3:/bucket`, which is what pathlib and abspath make of a URL."""
    if found := _COLLAPSED_URL.search(path):
        from fsspec import available_protocols

        return found[1] if found[1] in available_protocols() else None
    return None


def has_user(url: str) -> bool:
    return _USER.search(url) is not None


def hide_secrets(text: str, url: str = "") -> str:
    """Hides the user and query of any URL in `text`, and the password of `url` wherever a driver repeats it."""
    text = _QUERY.sub(r"\1***", _USER.sub("***", text))
    for user in _USER.findall(url):
        if password := user.partition(":")[2]:
            text = text.replace(password, "***").replace(unquote(password), "***")
    return text
