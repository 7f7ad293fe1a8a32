"""Finds what an optimizer holds, whatever is wrapped around it or kept within it.

No class is known by name. An inner optimizer is found among the attributes, and the wrapper's own `state_dict` says
what else there is to save.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hyperpar.errors import InvalidValueError
from hyperpar_torch import internals
from hyperpar_torch.optimizer_state import nests, packing
from hyperpar_torch.optimizer_state.attributes import unsaved_attributes
from hyperpar_torch.optimizer_state.contents import LOOSE_STATE, Contents

_OUTER = "outer"
"""The extra for a wrapper's own state by parameter, where its `state_dict` has only the inner optimizer's."""


def contents_of(value: Any) -> Contents | None:
    """What an optimizer holds. Returns None for anything else, and for one that only its own `state_dict` describes.

    Raises:
        InvalidValueError: If it is a `ZeroRedundancyOptimizer` whose state cannot be described.
    """
    if isinstance(value, Contents):
        return value
    if not _may_be_optimizer(value):
        return None
    optimizer = _without_proxy(value)
    holders = _holders(optimizer)
    sharded = next(filter(internals.is_zero_redundancy, holders.values()), None)
    if sharded is not None:
        is_only_wrapped = getattr(optimizer, "param_groups", None) is sharded.param_groups
        return _zero_contents(value, sharded) if is_only_wrapped else None
    if len(holders) == 1 and _is_ordinary(optimizer):
        contents = _direct_contents(value, optimizer)
        contents.extras |= _unsaved(holders, contents)
        return contents
    return _wrapper_contents(value, optimizer, holders)


def _may_be_optimizer(value: Any) -> bool:
    if isinstance(value, Optimizer):
        return True
    if isinstance(value, torch.nn.Module | LRScheduler | type) or not hasattr(value, "__dict__"):
        return False
    has_methods = all(callable(getattr(value, name, None)) for name in ("step", "state_dict", "load_state_dict"))
    # A trainer has those methods too, and is more than its optimizer.
    return has_methods and (hasattr(value, "param_groups") or not _holds_model(value))


def _holds_model(value: Any) -> bool:
    """Several models, or the parts of one, may be in a list or a dict."""
    attributes = list(vars(value).values())
    items = [item for attribute in attributes for _, item in nests.children(attribute)]
    return any(isinstance(item, torch.nn.Module) for item in (*attributes, *items))


def _acts_as_optimizer(value: Any) -> bool:
    """A scheduler has an optimizer and a `step` too, but neither of these."""
    return _may_be_optimizer(value) and (hasattr(value, "param_groups") or hasattr(value, "zero_grad"))


def _without_proxy(value: Any) -> Any:
    """A proxy poses as the class of its optimizer, so its inherited `load_state_dict` would change the proxy itself."""
    if "state" in vars(value):
        return value
    for inner in vars(value).values():
        if isinstance(inner, Optimizer) and isinstance(value, type(inner)) and value.state is inner.state:
            return inner
    return value


def _holders(outermost: Any) -> dict[str, Any]:
    """The object, and every optimizer and wrapper within it. Each goes by the attribute that holds it."""
    found = {_OUTER: outermost}
    waiting = [outermost]
    while waiting:
        for path, inner in _inner_optimizers(waiting.pop(0)):
            if all(inner is not known for known in found.values()):
                found[_unused_key(path, found)] = inner
                waiting.append(inner)
    return found


def _unused_key(key: str, taken: Mapping[str, Any]) -> str:
    while key in taken:
        key += "_"
    return key


def _inner_optimizers(holder: Any) -> Iterator[tuple[str, Any]]:
    for name, attribute in vars(holder).items():
        if name in ("state", "param_groups", "defaults"):
            continue
        if _acts_as_optimizer(attribute):
            yield name, attribute
        for position, (key, item) in enumerate(nests.children(attribute)):
            if _acts_as_optimizer(item):
                yield f"{name}.{key if isinstance(key, str) else position}", item


def _is_ordinary(optimizer: Any) -> bool:
    """Whether all its state is by parameter, and only PyTorch's own code would save it."""
    if not _has_own_state(optimizer) or internals.has_custom_state_dict(optimizer):
        return False
    return all(isinstance(key, torch.Tensor) for key in optimizer.state)


def _has_own_state(holder: Any) -> bool:
    return isinstance(holder, Optimizer) and "state" in vars(holder)


def _direct_contents(result: Any, optimizer: Optimizer) -> Contents:
    def finish(extras: Mapping[str, Any]) -> Any:
        optimizer.state.update(extras.get(LOOSE_STATE) or {})
        return result

    loose: dict[Any, Any] = {key: item for key, item in optimizer.state.items() if not torch.is_tensor(key)}
    extras = {LOOSE_STATE: loose} if loose else {}
    return Contents(optimizer, optimizer.state, optimizer.param_groups, finish, extras=extras)


def _zero_contents(value: Any, sharded: Any) -> Contents:
    local = getattr(sharded, "optim", None)
    if not isinstance(local, Optimizer):
        raise InvalidValueError("a ZeroRedundancyOptimizer with overlap_with_ddp is not supported; turn that off")
    own = contents_of(local)
    if own is None or len(own.param_groups) != len(sharded.param_groups):
        raise InvalidValueError(
            f"{type(local).__name__} has a state_dict that does not go by parameter, so its parts on the ranks of a "
            "ZeroRedundancyOptimizer cannot be joined; use it without that wrapper"
        )

    def finish(extras: Mapping[str, Any]) -> Any:
        own.finish(extras)
        return value

    whole = Contents(local, own.state, sharded.param_groups, finish, local_groups=own.param_groups, extras=own.extras)
    whole.rewritten = own.rewritten
    return whole


def _wrapper_contents(value: Any, wrapper: Any, holders: Mapping[str, Any]) -> Contents | None:
    # Of the holders that share one state, the innermost is the one whose algorithm it is for.
    by_state = {id(holder.state): name for name, holder in holders.items() if _has_own_state(holder)}
    optimizers = {name: holders[name] for name in by_state.values()}
    if not optimizers:
        return None
    state_dict = packing.unpack(wrapper, list(optimizers.values()), list(holders.values()))
    packs = list(packing.all_unpacked(state_dict))
    # A wrapper of several optimizers may give a list of their `state_dict`s.
    sequence_type = type(state_dict) if packs and type(state_dict) in (list, tuple) else None
    if sequence_type is not None:
        state_dict = {str(index): item for index, item in enumerate(state_dict)}
    is_keyed_by_text = isinstance(state_dict, dict) and all(type(key) is str for key in state_dict)
    is_wrapper = len(holders) > 1 and _acts_as_optimizer(wrapper)
    if not isinstance(state_dict, packing.Unpacked) and not (is_keyed_by_text and (packs or is_wrapper)):
        return None

    if isinstance(state_dict, packing.Unpacked):
        main = Contents(state_dict.source, state_dict.state, state_dict.param_groups, dict, extras=state_dict.extras)
        main.rewritten = state_dict.rewritten
    else:
        main = Contents(wrapper, {}, [], dict, extras=state_dict)
    main.has_own_state_dict = True
    # What the `state_dict` leaves out is saved beside it, and is loaded without the wrapper's help.
    packed_ids = {id(pack.source) for pack in packs}
    left_out = {name: optimizer for name, optimizer in optimizers.items() if id(optimizer) not in packed_ids}
    beside = {name: kept for name, kept in _unsaved(holders, main).items() if name not in main.extras}
    for name, optimizer in left_out.items():
        beside[_unused_key(name, main.extras)] = _direct_contents(optimizer, optimizer)
    main.extras |= beside

    def finish(extras: Mapping[str, Any]) -> Any:
        own = {key: item for key, item in extras.items() if key not in beside}
        loaded: Any = state_dict.finish(own) if isinstance(state_dict, packing.Unpacked) else own
        if sequence_type is not None:
            loaded = sequence_type(own[key] for key in state_dict)
        with _keeping_slots(left_out.values()):
            packing.load_packed(wrapper, loaded, list(holders.values()))
        return value

    main.finish = finish
    return main


@contextmanager
def _keeping_slots(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """A wrapper's `load_state_dict` may start afresh with whatever its `state_dict` leaves out."""
    loaded = [(optimizer, dict(optimizer.state)) for optimizer in optimizers]
    yield
    for optimizer, state in loaded:
        optimizer.state.clear()
        optimizer.state.update(state)


def _unsaved(holders: Mapping[str, Any], main: Contents) -> dict[str, Any]:
    def saved_tensor_ids() -> Iterator[int]:
        for holder in filter(_has_own_state, holders.values()):
            yield from map(id, nests.tensors_in([holder.param_groups, list(holder.state.values())]).values())
        yield from map(id, nests.tensors_in(main.extras).values())

    unsaved: dict[str, Any] = {}
    for holder in holders.values():
        unsaved |= unsaved_attributes(holder, saved_tensor_ids())
    return unsaved
