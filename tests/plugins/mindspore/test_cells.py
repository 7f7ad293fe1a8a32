import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import hyperpar as hp
from hyperpar.checkpoint.locate import open_checkpoint
from hyperpar.layout import Box
from hyperpar_mindspore import cells

PLATFORM = hp.get_platform("mindspore")
PARAMETERS = ["first.weight", "second.weight", "listed.0"]


def ones(*shape):
    return ms.Tensor(np.ones(shape, "f4"))


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.tied = (nn.Dense(4, 4, has_bias=False) for _ in range(3))
        self.tied.weight = self.first.weight
        self.again = self.second
        self.listed = [ms.Parameter(ones(1), name="listed")]
        self.register_buffer("scale", ones(4))
        self.register_buffer("scratch", ones(4), persistent=False)

    @ms.jit
    def construct(self, x):
        return x * self.scale


def test_names_are_attribute_paths():
    net = Net()
    net.second.weight.name = net.first.weight.name
    assert [name for name, _ in PLATFORM.named_parameters(net)] == PARAMETERS
    branch = PLATFORM.expand(net)
    assert (
        set(branch.children) == {*PARAMETERS, "tied.weight", "again.weight", "scale"} == {*net.state_dict(), "listed.0"}
    )
    assert branch.rebuild(dict(branch.children)) is net
    assert PLATFORM.expand({}) is None
    with pytest.raises(hp.HyperparError, match="Cell"):
        PLATFORM.named_parameters(3)


def test_wrappers_add_no_prefix():
    net = nn.Dense(2, 2)
    step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), nn.Adam(net.trainable_params()))
    names = [name for name, _ in PLATFORM.named_parameters(step)]
    assert [name for name in names if not name.startswith("optimizer.")] == ["weight", "bias"]


def test_a_compiled_graph_sees_a_loaded_buffer():
    net = Net()
    assert net(ones(4)).asnumpy().tolist() == [1] * 4
    branch = PLATFORM.expand(net)
    branch.rebuild({"scale": PLATFORM.view_tensor(branch.children["scale"]).load(lambda box, out: out.fill(5))})
    assert net(ones(4)).asnumpy().tolist() == [5] * 4


def test_extra_state():
    class Counter(nn.Cell):
        count = 1

        def get_extra_state(self):
            return self.count

        def set_extra_state(self, state):
            self.count = state

    branch = PLATFORM.expand(nn.SequentialCell([Counter()]))
    assert branch.children == {"0._extra_state": 1}
    assert branch.rebuild({"0._extra_state": 7})[0].count == 7


def test_a_pipeline_stage_holds_only_its_own_parameters():
    net = Net()
    net.first.weight.set_data(ones(2, 4), slice_shape=True)
    net.parameter_layout_dict = {net.first.weight.name: ([2], [0, -1], [2, 4], 0, True, "", [], [])}
    net.parallel_parameter_name_list = [net.first.weight.name, "listed"]
    children = cells.expand(net, rank=3, world_size=4).children
    assert children["first.weight"].boxes == children["tied.weight"].boxes == (Box((2, 0), (2, 4)),)
    assert children["first.weight"].mesh_layout().rank_list == (2, 3)
    assert children["second.weight"].boxes == ()
    assert children["listed.0"] is net.listed[0]
    assert cells.expand(net, rank=1, world_size=2).children["second.weight"] is net.second.weight

    with pytest.raises(hp.HyperparError, match="which slice"):
        PLATFORM.view_tensor(net.first.weight)
    net.second.weight.name = net.first.weight.name
    with pytest.raises(hp.HyperparError, match=r"second\.weight.*its own name"):
        cells.expand(net, rank=1, world_size=2)


def test_the_manifest_records_a_parameters_own_name_where_it_differs(tmp_path):
    net = Net()
    net.second.weight.name = "backbone.kernel"
    hp.save(tmp_path, net)
    native_names = open_checkpoint(tmp_path).metadata.native_names
    assert (native_names["second.weight"], native_names["listed.0"]) == ("backbone.kernel", "listed")
    assert native_names.keys().isdisjoint([net.first.weight.name, "scale"])
    assert net.first.weight.name in hp.read(tmp_path)
