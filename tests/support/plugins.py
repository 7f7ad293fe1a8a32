"""Installs plugins for one test, as distributions on the import path."""

import importlib
import sys
import textwrap

import pytest

from hyperpar.hooks import plugins


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """A function that takes a plugin's name and source. Python finds the plugins in the order of the calls."""
    module_names = []
    monkeypatch.setattr(sys, "path", list(sys.path))

    def install(name, source):
        site = tmp_path / f"site_{name}"
        metadata = site / f"{name}-1.0.dist-info"
        metadata.mkdir(parents=True)
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(f"[hyperpar]\n{name} = {name}_plugin\n")
        (site / f"{name}_plugin.py").write_text(textwrap.dedent(source))
        module_names.append(f"{name}_plugin")
        sys.path.append(str(site))
        importlib.invalidate_caches()
        plugins.reset()

    yield install
    plugins.reset()
    for module_name in module_names:
        sys.modules.pop(module_name, None)
