"""The plugin guide's complete examples of a kind of state, a format and a run directory work as it says."""

import re
from collections import deque
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import hyperpar as hp
from hyperpar.cli import main
from hyperpar.errors import AlreadyExistsError, DamagedError, InvalidValueError

GUIDE = Path(__file__).parents[2] / "docs" / "plugins.md"
MATRIX = np.arange(6, dtype="float32").reshape(2, 3)


def example(heading):
    section = GUIDE.read_text().partition(f"## {heading}\n")[2]
    return re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]


@pytest.fixture(autouse=True)
def _install_examples(install_plugin, tmp_path, monkeypatch):
    install_plugin("guide_kind", example("From a package"))
    install_plugin("guide_format", example("Formats"))
    install_plugin("guide_run", example("Run directories"))
    monkeypatch.chdir(tmp_path)


def write_round(step, *, to="json", is_done=True):
    hp.save(f"source-{step}", {"w": MATRIX + step})
    folder = Path(f"run/round-{step}")
    hp.convert(f"source-{step}", folder, to=to)
    if is_done:
        (folder / "DONE").touch()
    return folder


def resume():
    with hp.Checkpointer("run") as checkpoints:
        return checkpoints.resume({"w": np.zeros_like(MATRIX)})


def test_a_regular_expression_comes_back():
    pattern = re.compile("a+", re.IGNORECASE)
    hp.save("checkpoint", {"filters": [pattern]})
    assert hp.load("checkpoint", {"filters": [re.compile("")]}) == {"filters": [pattern]}


def test_an_error_from_expand_names_the_object_and_changes_nothing(install_plugin):
    source = """
        from collections import deque
        from hyperpar.errors import InvalidValueError
        from hyperpar.hooks import hookimpl
        from hyperpar.state import StateKind

        def expand(value):
            if isinstance(value, deque) and value.maxlen is None:
                raise InvalidValueError("a queue must have a limit")

        @hookimpl(tryfirst=True)
        def hyperpar_state_kinds():
            return [StateKind("limit", expand)]
    """
    install_plugin("limit", source)
    state = {"w": np.zeros_like(MATRIX), "log": {"recent": deque()}}
    with pytest.raises(InvalidValueError, match=r"log\.recent.*a queue must have a limit"):
        hp.save("checkpoint", state)
    assert not Path("checkpoint").exists()

    hp.save("checkpoint", {"w": MATRIX, "log": {"recent": deque([1], maxlen=2)}})
    with pytest.raises(InvalidValueError, match=r"log\.recent.*a queue must have a limit"):
        hp.load("checkpoint", state)
    assert not state["w"].any()


def test_the_format_keeps_tensors_and_says_what_it_leaves_out():
    tensors = {"w": MATRIX, "scalar": np.array(7), "empty": np.zeros((0, 2), "bool")}
    hp.save("native", {**tensors, "epoch": 3})
    assert hp.convert("native", "exported", to="json").left_out == ["epoch"]
    exported = hp.read("exported")
    assert set(exported) == set(tensors)
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(exported[name], tensor, strict=True)

    column = np.zeros((2, 1), "float32")
    hp.load("exported", {"w": hp.Sharded(column, global_shape=(2, 3), offset=(0, 2))}, strict=False)
    assert column.tolist() == [[2], [5]]


@pytest.mark.parametrize("command", [["inspect", "run"], ["verify", "run"], ["diff", "run", "source-2"]], ids=str)
def test_the_commands_take_a_foreign_run_in_a_foreign_format(command):
    write_round(1)
    write_round(2)
    result = CliRunner().invoke(main, command)
    assert result.exit_code == 0, result.output


def test_a_run_stands_for_its_latest_finished_step():
    write_round(9)
    write_round(10)
    write_round(11, is_done=False)
    np.testing.assert_array_equal(hp.read("run")["w"], MATRIX + 10)
    assert resume().step == 10


def cut_the_json_short(folder):
    (folder / "tensors.json").write_text('{"w": {"sha')


def leave_only_done(folder):
    for file in folder.iterdir():
        if file.name != "DONE":
            file.unlink()


def change_a_value(folder):
    stored = (MATRIX + 2).tobytes()
    (file,) = [file for file in folder.iterdir() if stored in file.read_bytes()]
    file.write_bytes(file.read_bytes().replace(stored, bytes(len(stored))))


@pytest.mark.parametrize(
    ("to", "damage"), [("json", cut_the_json_short), ("json", leave_only_done), ("hyperpar", change_a_value)]
)
def test_a_damaged_foreign_step_is_passed_over(to, damage, caplog):
    write_round(1)
    damage(write_round(2, to=to))
    resumed = resume()
    assert resumed.step == 1
    np.testing.assert_array_equal(resumed.state["w"], MATRIX + 1)
    assert "round-2" in caplog.text


def test_a_run_of_only_damaged_steps_is_no_fresh_start():
    cut_the_json_short(write_round(1))
    with pytest.raises(DamagedError, match="round-1"):
        resume()


def test_a_run_goes_on_past_a_damaged_foreign_step_and_leaves_it_there():
    write_round(1)
    damaged = write_round(5)
    cut_the_json_short(damaged)
    with hp.Checkpointer("run") as checkpoints:
        assert checkpoints.resume({"w": np.zeros_like(MATRIX)}).step == 1
        checkpoints.save(2, {"w": MATRIX + 2})
    assert resume().step == 2
    assert sorted(file.name for file in damaged.iterdir()) == ["DONE", "tensors.json"]


@pytest.mark.parametrize("option", ["tryfirst", "trylast"])
def test_the_own_step_comes_before_a_foreign_one_of_the_same_number(option, install_plugin):
    source = example("Run directories").replace("@hookimpl", f"@hookimpl({option}=True)")
    install_plugin(f"guide_{option}", source.replace('"rounds"', f'"{option}"'))
    write_round(5)
    with hp.Checkpointer("run") as checkpoints:
        checkpoints.resume({"w": np.zeros_like(MATRIX)})
        checkpoints.save(5, {"w": -MATRIX})
    np.testing.assert_array_equal(resume().state["w"], -MATRIX)
    np.testing.assert_array_equal(hp.read("run")["w"], -MATRIX)


@pytest.mark.parametrize("step", [4, 5])
def test_a_later_foreign_step_blocks_a_save(step):
    write_round(5)
    with pytest.raises(AlreadyExistsError, match="5"), hp.Checkpointer("run") as checkpoints:
        checkpoints.save(step, {"w": MATRIX})
    np.testing.assert_array_equal(resume().state["w"], MATRIX + 5)
