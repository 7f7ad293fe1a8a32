"""How PyTorch programs open a DCP checkpoint, with no help from hyperpar."""

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict


class AppState:
    """The wrapper of PyTorch's tutorial."""

    def __init__(self, model, optimizer, *, is_flat=False):
        self._objects = (model, optimizer)
        self._options = StateDictOptions(flatten_optimizer_state_dict=is_flat)

    def state_dict(self):
        model, optimizer = get_state_dict(*self._objects, options=self._options)
        return {"model": model, "optim": optimizer}

    def load_state_dict(self, state):
        set_state_dict(
            *self._objects, model_state_dict=state["model"], optim_state_dict=state["optim"], options=self._options
        )


def dcp_load(path, state, model_key="model", optimizer_key="optimizer", **options):
    """Loads into the objects of a state, and returns it with its plain values replaced."""
    objects = (state[model_key], state[optimizer_key])
    model, optimizer = get_state_dict(*objects)
    target = state | {model_key: model, optimizer_key: optimizer}
    dcp.load(target, checkpoint_id=path, **options)
    set_state_dict(*objects, model_state_dict=target[model_key], optim_state_dict=target[optimizer_key])
    return target | {model_key: objects[0], optimizer_key: objects[1]}
