import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from hyperpar.cli import main

DATA = Path(__file__).parents[3] / "shared" / "data"


@pytest.fixture
def data():
    if not DATA.is_dir():
        pytest.skip("needs third-party configs and measurements, which are not part of the project")
    return DATA


@pytest.fixture
def write(tmp_path):
    def write(content, name="config.json"):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content), newline="")
        return tmp_path / name

    return write


@pytest.fixture
def run():
    return lambda *arguments: CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def llama(write):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    return write({"model_type": "llama", "num_hidden_layers": 32, "vocab_size": 128256, **sizes}, "llama.json")
