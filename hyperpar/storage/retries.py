"""Which failures of a remote store are worth another attempt, and how long to wait for it."""

import random
from collections.abc import Iterator

ATTEMPTS = 6
FIRST_DELAY_SECONDS = 0.25
NOT_IMPLEMENTED = 501
_BUSY_STATUSES = (408, 429)
# S3 gives these a 4xx status, although the same request may succeed.
_TRANSIENT_CODES = {"RequestTimeout", "ConditionalRequestConflict", "BadDigest", "XAmzContentSHA256Mismatch"}
# By name, because the libraries that define them are optional: builtins, asyncio, botocore and aiohttp.
_TRANSIENT_CLASSES = {
    "ConnectionError",
    "TimeoutError",
    "HTTPClientError",
    "IncompleteReadError",
    "ResponseParserError",
    "ClientConnectionError",
    "ClientPayloadError",
}
_jitter = random.SystemRandom()  # differs between forked ranks, and leaves the training run's generator alone


def delay(failures: int) -> float:
    return FIRST_DELAY_SECONDS * 2.0 ** (failures - 1) * _jitter.uniform(0.5, 1)


def is_transient(error: BaseException) -> bool:
    # Before the status: aiohttp labels a reply that was cut short with a 400 of its own.
    if any(kind.__name__ in _TRANSIENT_CLASSES for cause in _causes(error) for kind in type(cause).__mro__):
        return True
    status, code = http_reply(error)
    if status >= 400:
        return (status >= 500 and status != NOT_IMPLEMENTED) or status in _BUSY_STATUSES or code in _TRANSIENT_CODES
    return code in ("InternalError", "SlowDown")  # S3 can begin a successful reply and end it with an error


def http_reply(error: BaseException) -> tuple[int, str]:
    """The status and S3 error code behind a driver's exception; 0 and nothing if the server did not answer."""
    for cause in _causes(error):
        if isinstance(reply := getattr(cause, "response", None), dict):
            return reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), reply.get("Error", {}).get("Code", "")
        for attribute in ("status", "status_code", "code"):
            if isinstance(status := getattr(cause, attribute, None), int):
                return status, ""
    return 0, ""


def _causes(error: BaseException) -> Iterator[BaseException]:
    yield error
    if error.__cause__ is not None:
        yield error.__cause__
