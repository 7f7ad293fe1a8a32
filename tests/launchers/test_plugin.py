"""A launcher that a plugin adds. These tests only read variables, and connect to no host that they name."""

import re
from pathlib import Path

import pytest

import hyperpar as hp
from hyperpar.errors import PlatformError
from hyperpar.launchers import Launch, detect_launch

GUIDE = Path(__file__).parents[2] / "docs" / "plugins.md"
GRID = {
    "GRID_TASK": "5",
    "GRID_TASKS": "8",
    "GRID_SLOT": "1",
    "GRID_SLOTS": "4",
    "GRID_HEAD": "head",
    "GRID_PORT": "90",
}
ONE_TASK_PER_NODE = GRID | {"GRID_SLOT": "0", "GRID_SLOTS": "1"}
TORCHRUN = {"RANK": "21", "WORLD_SIZE": "32", "LOCAL_RANK": "1"}

FAULTY = """
from hyperpar.hooks import hookimpl
from hyperpar.launchers import Launch, Launcher

@hookimpl
def hyperpar_launchers():
    return [Launcher("faulty", {arguments})]
"""


def code_in_guide(heading):
    section = GUIDE.read_text().partition(f"\n## {heading}\n")[2]
    return re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]


@pytest.fixture
def grid(install_plugin):
    install_plugin("grid", code_in_guide("Launchers"))


def test_the_guides_launcher_gives_the_place(grid, monkeypatch):
    assert detect_launch(GRID) == Launch("grid", 5, 8, 1, 4, host="head", port=90)
    assert detect_launch({}) == Launch()
    assert detect_launch(TORCHRUN).launcher == "torchrun"

    for name, value in GRID.items():
        monkeypatch.setenv(name, value)
    platform = hp.get_platform("numpy")
    assert (platform.get_rank(), platform.get_world_size()) == (5, 8)


def test_a_plugins_launcher_comes_first_unless_it_may_be_outer(grid):
    assert detect_launch(GRID | TORCHRUN).launcher == "grid"
    assert detect_launch(ONE_TASK_PER_NODE | TORCHRUN).rank == 21
    assert detect_launch(ONE_TASK_PER_NODE).launcher == "grid"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"GRID_TASKS": ""}, "GRID_TASK is set but GRID_TASKS is not"),
        ({"GRID_TASK": "8"}, "GRID_TASK must be an integer, from 0 to 7"),
        ({"GRID_HEAD": ""}, "launcher: grid.*set GRID_HEAD,"),
        ({"WORLD_SIZE": "2"}, r"a world of 8 \(launcher: grid\)"),
    ],
)
def test_its_errors_name_its_variables(grid, change, message):
    with pytest.raises(PlatformError, match=message):
        detect_launch(GRID | change).rendezvous()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("lambda environment: 1 / 0", "ZeroDivisionError"),
        ("lambda environment: None, lambda environment: 1 / 0", "ZeroDivisionError"),
        ("lambda environment: (0, 2)", "expected a Launch or None"),
        ("lambda environment: Launch(rank=2, world_size=2)", "found rank 2 of 2"),
    ],
)
def test_a_faulty_launcher_never_gives_a_world_of_one(install_plugin, arguments, message):
    install_plugin("faulty", FAULTY.format(arguments=arguments))
    with pytest.raises(PlatformError, match=f"the launcher 'faulty' failed.*{message}"):
        detect_launch({})


def test_the_guides_wrapper_hides_a_launcher(install_plugin):
    mpirun = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}
    assert detect_launch(mpirun).launcher == "openmpi"
    install_plugin("hiding", "from hyperpar.hooks import hookimpl\n" + code_in_guide("Hooks and their order"))
    assert detect_launch(mpirun) == Launch()
