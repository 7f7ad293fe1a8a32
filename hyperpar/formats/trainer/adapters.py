"""What to say of a step whose model is a PEFT adapter."""

from collections.abc import Collection, Iterable

from hyperpar.formats.peft.names import DEFAULT_ADAPTER
from hyperpar.state.names import some_names


def is_adapters_own(name: str, adapters: Collection[str] = ()) -> bool:
    return any(part == DEFAULT_ADAPTER or part in adapters for part in name.split("."))


def adapter_note(names: Iterable[str], adapters: Collection[str] = ()) -> str:
    """PEFT stores the embeddings too if they were resized or adapted, although they are frozen."""
    frozen = [name for name in names if name.endswith(".weight") and not is_adapters_own(name, adapters)]
    if frozen:
        return (
            f"its model is only a PEFT adapter and {some_names(frozen)}, so load the base weights first, and then this "
            "into the whole model with strict=False"
        )
    return "its model is only a PEFT adapter, which loads into hyperpar.Trainable(model)"
