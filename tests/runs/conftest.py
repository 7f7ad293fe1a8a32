import pytest

from tests.storage.conftest import install
from tests.support.s3 import s3_server, s3_url

__all__ = ["install", "s3_server", "s3_url"]


@pytest.fixture(params=["disk", "s3"])
def run(request, tmp_path):
    """A run's directory, which does not exist yet, on each kind of storage."""
    return str(tmp_path / "run") if request.param == "disk" else request.getfixturevalue("s3_url")
