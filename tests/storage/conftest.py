import uuid

import fsspec
import pytest

from hyperpar.storage import retries
from tests.storage.proxy import Proxy
from tests.support.s3 import point_at, s3_server, s3_url

__all__ = ["s3_server", "s3_url"]


@pytest.fixture(autouse=True)
def _short_delays(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_DELAY_SECONDS", 0.001)


@pytest.fixture
def memory_url():
    url = f"memory://tests/{uuid.uuid4().hex}"
    yield url
    if (memory := fsspec.filesystem("memory")).exists(url):
        memory.rm(url, recursive=True)


@pytest.fixture
def proxy(s3_server, s3_url, monkeypatch):
    with Proxy(s3_server) as server:
        point_at(monkeypatch, server.endpoint)
        yield server
        server.shutdown()
