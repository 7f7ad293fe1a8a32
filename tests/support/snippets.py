"""Runs the Python in a page of the docs, in a new process and an empty directory."""

import json
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_BLOCK = re.compile(r"(<!-- a fragment -->\n)?```python\n(.*?)```", re.DOTALL)
_CONFIG = {"model_type": "llama", "num_hidden_layers": 4, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 64}


def code_of(page):
    """A block after `<!-- a fragment -->` needs things that the page does not make, and is only compiled."""
    blocks = _BLOCK.findall(page.read_text())
    for _, code in blocks:
        compile(code, page.name, "exec")
    return "\n".join(code for is_fragment, code in blocks if not is_fragment)


def needs_a_framework(page):
    return bool(re.search(r"\b(torch|jax|mindspore)\b", code_of(page)))


def check_page(page, directory):
    (directory / "config.json").write_text(json.dumps(_CONFIG | {"num_attention_heads": 4}))
    result = subprocess.run(
        [sys.executable, "-c", code_of(page)], cwd=directory, capture_output=True, text=True, timeout=200
    )
    assert result.returncode == 0, result.stderr
