import os
import re
import sys
import uuid

import fsspec
import pytest

from hyperpar.hooks import plugins
from hyperpar.storage import retries
from tests.storage.proxy import Proxy
from tests.support.s3 import point_at, s3_server, s3_url
from tests.support.snippets import ROOT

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


@pytest.fixture
def install(tmp_path_factory, monkeypatch):
    """A function that installs a plugin from its source, for this process and its children, until the test ends."""
    site = tmp_path_factory.mktemp("site")
    modules = []

    def install_plugin(name, source):
        module = f"hyperpar_{name}"
        modules.append(module)
        (site / f"{module}.py").write_text(source)
        metadata = site / f"{module}-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: hyperpar-{name}\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(f"[hyperpar]\n{name} = {module}\n")
        monkeypatch.syspath_prepend(site)
        monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
        plugins.reset()

    yield install_plugin
    for module in modules:
        sys.modules.pop(module, None)
    plugins.reset()


@pytest.fixture
def vault_url(install, tmp_path_factory, monkeypatch):
    """A directory in the storage that the plugin guide has as its example."""
    section = (ROOT / "docs" / "plugins.md").read_text().partition("\n## Storages\n")[2]
    install("vault", re.search(r"```python\n(.*?)```", section, re.DOTALL)[1])
    monkeypatch.setenv("VAULT_DATABASE", str(tmp_path_factory.mktemp("vault") / "files.db"))
    return "vault://team/run"
