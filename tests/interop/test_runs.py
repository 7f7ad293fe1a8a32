"""The best step, the guard against NaNs and a rollback, with each framework's own tensors."""

import sys

import pytest

from hyperpar.testing import run_ranks
from tests.support.runs import inspected

TENSORS = {
    "torch": """
import torch
weights = lambda values: torch.nn.Parameter(torch.tensor(values, dtype=torch.bfloat16))
loss = lambda value: torch.tensor(value, requires_grad=True) * 1
first = lambda tensor: tensor[0].item()
""",
    "jax": """
import jax.numpy as jnp
weights = lambda values: jnp.array(values, jnp.bfloat16)
loss = lambda value: jnp.array(value, jnp.bfloat16)
first = lambda tensor: float(tensor[0])
""",
    "mindspore": """
import mindspore as ms
weights = lambda values: ms.Parameter(ms.Tensor(values, ms.float16), name="w")
loss = lambda value: ms.Tensor(value, ms.float32)
first = lambda tensor: float(tensor.asnumpy()[0])
""",
}
SCRIPT = """
import sys, warnings, hyperpar as hp
hp.init(sys.argv[2])
nan = float("nan")
with hp.Checkpointer(sys.argv[1], keep=1, keep_best=1, every_steps=1) as checkpoints:
    checkpoints.resume({"w": weights([0.0, 0.0])})
    for step, last, metric in ((1, 1.0, 0.5), (2, 1.0, 0.75), (3, 1.0, 1.5), (4, nan, nan), (5, float("inf"), 0.25)):
        state, metric = {"w": weights([float(step), last])}, loss(metric)
        with warnings.catch_warnings(action="error", category=UserWarning):
            checkpoints.maybe_save(step, state, metric=metric)
    print(checkpoints.resume({"w": weights([0.0, 0.0])}).report.notes[0])
    print(first(checkpoints.roll_back({"w": weights([0.0, 0.0])}, step=3).state["w"]))
"""


@pytest.mark.parametrize("framework", TENSORS)
def test_a_run_that_diverges_goes_back_to_its_last_finite_step(tmp_path, framework):
    command = [sys.executable, "-c", TENSORS[framework] + SCRIPT, tmp_path, framework]
    (output,) = run_ranks(command, 1, env={"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"})
    assert "The last finite step is 3" in output
    assert "3.0" in output.splitlines()
    listing = inspected(tmp_path)
    assert [(found["step"], found["metric"]) for found in listing["steps"]] == [(1, 0.5), (3, 1.5)]
    assert [(found["step"], found["health"]) for found in listing["set_aside"]] == [(5, "non-finite")]
