"""Checks that apply to any other tool's run."""

import subprocess
import sys

import hyperpar as hp

_READ_ALL = """
import sys
import hyperpar as hp
contents = hp.read(sys.argv[1])
print(*dict(contents), sep="\\n")
assert not {"torch", "jax", "mindspore", "megatron"} & set(sys.modules)
"""


def names_read_without_frameworks(path):
    result = subprocess.run([sys.executable, "-c", _READ_ALL, path], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return set(result.stdout.splitlines())


def check_left_untouched(run, state, step, **options):
    """Resumes from their step, and saves two of hyperpar's, of which only the last is kept."""
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    with hp.Checkpointer(run, keep=1, **options) as checkpoints:
        resumed = checkpoints.resume(state)
        assert resumed.step == step
        checkpoints.save(step + 1, resumed.state)
        checkpoints.save(step + 2, resumed.state)
    assert {path: path.read_bytes() for path in before} == before
    assert hp.Checkpointer(run, **options).resume(state).step == step + 2
