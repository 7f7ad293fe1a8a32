"""Paths and TOML files that would otherwise end in a traceback, or in a long wait."""

import re

import pytest
from click.testing import CliRunner

import hyperpar as hp
from hyperpar.cli import main
from hyperpar.errors import InvalidValueError
from hyperpar.text_files import parse_toml

LONG_KEY = "a." * 100_000 + "a"
DOTS = "a." * 100


@pytest.mark.parametrize(
    "line",
    [
        f"{LONG_KEY} = 1",
        f"[{LONG_KEY}]",
        f"[[{LONG_KEY}]]",
        f"x = {{{LONG_KEY} = 1}}",
        "\"=\" . '#' . " * 50_000 + "a = 1",
    ],
    ids=["key", "table", "array of tables", "inline table", "quoted parts"],
)
def test_a_key_of_very_many_parts_is_refused(line):
    with pytest.raises(InvalidValueError, match=r"x\.toml, line 3: .* at most 32 parts, found 100,001"):
        parse_toml(f'text = """\n"""\n{line}\n', "x.toml")


def test_dots_that_are_in_no_key_do_not_count():
    text = f"""
# {DOTS} "
"{DOTS}" = "\\"{DOTS}\\\\"
literal = '{DOTS}\\'
long = \"\"\"
\\\"\"\"{DOTS}\"\"\"\"
long_literal = '''
'{DOTS}'''
numbers = [{"0.5, " * 100}]
"""
    assert parse_toml(text, "x.toml") == {
        DOTS: f'"{DOTS}\\',
        "literal": f"{DOTS}\\",
        "long": f'"""{DOTS}"',
        "long_literal": f"'{DOTS}",
        "numbers": [0.5] * 100,
    }


@pytest.mark.parametrize(
    "text", [f"{LONG_KEY} = 1", f"{'a' * 200_000} = 1", '\\"""' * 50_000, "a = " + "[" * 200_000], ids=range(4)
)
@pytest.mark.parametrize(
    "command", ["diff a a --rules bad.toml", "describe bad.toml", "estimate config.json --hardware-file bad.toml"]
)
def test_each_command_that_reads_toml_gives_a_short_error(tmp_path, monkeypatch, command, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.toml").write_text(text)
    (tmp_path / "config.json").write_text(
        '{"model_type": "gpt2", "n_embd": 64, "n_head": 4, "n_layer": 2, "vocab_size": 99}'
    )
    result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    assert result.exit_code == 2
    assert "bad.toml" in result.stderr
    assert len(result.stderr) < 1000


CALLS = {
    "save": lambda path: hp.save(path, {"epoch": 1}),
    "load": lambda path: hp.load(path, {"epoch": 1}),
    "read": hp.read,
    "resume": lambda path: hp.Checkpointer(path).resume({"epoch": 1}),
    "convert": lambda path: hp.convert("source", path),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("path", "message"), [("~nosuchuser", "no such user"), ("~nosuchuser/run", "no such user"), ("~a\0", "null")]
)
def test_a_path_that_cannot_be_expanded_is_refused(tmp_path, monkeypatch, call, path, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidValueError, match=message):
        CALLS[call](path)
    assert not list(tmp_path.iterdir())


def test_a_tilde_is_home_only_at_the_very_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    with pytest.raises(InvalidValueError) as refusal:
        hp.read("~nosuchuser")
    advised = re.search(r"write (\S+)", str(refusal.value))[1]
    for path in (advised, "./~other", "~/run"):
        hp.save(path, {"epoch": 1})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["home", "~nosuchuser", "~other"]
    assert hp.read(tmp_path / "home" / "run")["epoch"] == 1
