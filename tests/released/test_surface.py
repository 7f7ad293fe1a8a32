"""Today's names, flags and JSON keys are compatible with the release's. Never regenerate the files that hold those."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.released.compatibility import command_breaks, name_breaks, output_breaks

ROOT = Path(__file__).parents[2]
RELEASE = ROOT / "tests" / "fixtures" / "release_1"
SURFACE = json.loads((RELEASE / "surface.json").read_text())
OUTPUTS = json.loads((RELEASE / "json_output.json").read_text())


def printed_by(module):
    """Describing starts a platform and sets signal handlers, so it gets a process of its own."""
    result = subprocess.run([sys.executable, "-m", module], cwd=ROOT, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def assert_compatible(released, current, find_breaks):
    breaks = []
    for name, described in released.items():
        for sentence in find_breaks(described, current.get(name)):
            breaks.append(f"{name}: {sentence}")
    assert not breaks, "these changes break programs written against the release:\n" + "\n".join(breaks)


@pytest.fixture(scope="module")
def surface():
    return printed_by("tests.released.surface")


def test_released_names_keep_working(surface):
    assert_compatible(SURFACE["names"], surface["names"], name_breaks)


def test_released_flags_keep_working(surface):
    assert_compatible(SURFACE["commands"], surface["commands"], command_breaks)


def test_released_json_keys_are_still_printed():
    assert_compatible(OUTPUTS, printed_by("tests.released.json_output"), output_breaks)


def test_every_released_command_with_json_is_recorded():
    with_json = {name for name, command in SURFACE["commands"].items() if "--json" in command["options"]}
    assert with_json == {f"hyperpar {line.split()[0]}" for line in OUTPUTS}
