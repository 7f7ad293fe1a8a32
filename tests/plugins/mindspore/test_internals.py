"""Fails if a MindSpore release changes one of the private attributes that the backend uses."""

import re
import subprocess
import sys
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import nn
from mindspore.common.initializer import initializer

from hyperpar_mindspore import internals


def test_cell_members():
    cell = nn.Cell()
    cell.child, cell.weight = nn.ReLU(), ms.Parameter(ms.Tensor([1.0]))
    cell.register_buffer("kept", ms.Tensor([1.0]))
    cell.register_buffer("dropped", ms.Tensor([1.0]), persistent=False)
    members = internals.own_cells(cell), internals.own_parameters(cell), internals.own_persistent_buffers(cell)
    assert [list(names) for names in members] == [["child"], ["weight"], ["kept"]]


def test_parameter_details():
    with nn.no_init_parameters():
        parameter = ms.Parameter(initializer("ones", (2, 3)), storage_format="FRACTAL_NZ")
    assert internals.declared_shape(parameter) == (2, 3)
    assert internals.storage_format(parameter) == "FRACTAL_NZ"
    assert not internals.is_copy_from_another_stage(parameter)
    assert parameter.has_init
    internals.drop_initializer(parameter)
    assert not parameter.has_init


class Shift(nn.Cell):
    def __init__(self):
        super().__init__()
        self.amount = ms.Tensor(np.ones(1, "f4"))

    def construct(self, x):
        return x + self.amount


def test_cells_compiled_in_graph_mode_compile_again():
    cell, zero = Shift(), ms.Tensor(np.zeros(1, "f4"))
    ms.set_context(mode=ms.GRAPH_MODE)
    try:
        assert cell(zero).asnumpy() == 1
        cell.amount.asnumpy()[0] = 2
        internals.forget_compiled_graphs()
        assert cell(zero).asnumpy() == 2
    finally:
        ms.set_context(mode=ms.PYNATIVE_MODE)


def test_communication_state():
    assert internals.communication_was_initialised() is False


def test_no_other_module_reaches_into_mindspore():
    private = re.compile(r"(?<!self)\._[a-z]|param_info|mindspore\S* import _")
    sources = Path(internals.__file__).parent.glob("*.py")
    assert [path.name for path in sources if private.search(path.read_text())] == ["internals.py"]


def test_the_entry_module_does_not_import_mindspore():
    code = "import sys, hyperpar_mindspore as m; m.hyperpar_backend(); sys.exit('mindspore' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0


def test_auto_prefix():
    assert internals.adds_prefixes(nn.Cell())
    assert not internals.adds_prefixes(nn.Cell(auto_prefix=False))


def test_a_cells_own_books():
    assert {"_params", "_cells", "_params_list"} <= internals.cell_attributes()
