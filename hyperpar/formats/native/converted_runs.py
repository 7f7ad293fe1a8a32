"""The other views of a checkpoint that `convert` has made of another tool's run."""

from hyperpar.formats.reader import Reader
from hyperpar.formats.renaming import RenamedReader, WithUnread
from hyperpar.formats.run_names import MODEL

# Earlier releases converted such a run under its tool's names: a model's alone, or Lightning's.
_WEIGHT_PREFIXES = ("", "state_dict.")


def weights_views(run: Reader) -> list[Reader]:
    """The weights alone, so that a program which loaded them from such a conversion keeps working."""
    is_converted_run = bool(run.metadata.optional)
    if not is_converted_run:
        return []
    weights = {name.removeprefix(f"{MODEL}."): name for name in run.metadata.names if name.startswith(f"{MODEL}.")}
    views = [{prefix + name: stored for name, stored in weights.items()} for prefix in _WEIGHT_PREFIXES if weights]
    return [WithUnread(RenamedReader(run, names), ["the run's optimizer and progress"]) for names in views]
