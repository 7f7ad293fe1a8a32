"""How a plugin says which rules `"auto"` stands for."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from hyperpar.metadata import Metadata, StoredTensor
from hyperpar.rules.base import Rule


@dataclass(frozen=True, kw_only=True)
class TensorSource:
    """What a tensor was before the rules that precede `"auto"`. If they joined several, this is the first.

    Args:
        name: Its name in the state, or in the source of a conversion.
        maker: The name of its platform, if that is known. A conversion gives the source's format otherwise.
        holder: The innermost object around it that was taken apart, with that object's name in the state.
        class_names: The dotted names of the classes of the objects that it lies directly in, if they are known.
        rules: Those of the preceding rules that apply to it.
    """

    name: str
    maker: str | None
    holder: tuple[str, object] | None
    class_names: Sequence[str]
    rules: Sequence[Rule]


@dataclass(frozen=True)
class Trial:
    """What would become of one tensor under some proposed rules, and then the user's later ones.

    Args:
        stored: The tensors that would be stored for it, by name.
        rules: Those of the user's later rules that apply to it.
    """

    stored: Mapping[str, StoredTensor]
    rules: Sequence[Rule]


@dataclass(frozen=True, kw_only=True)
class RuleRequest:
    """One rank's state, or the source of a conversion, as it is where `"auto"` stands among the rules.

    Every name is the one that the rules before that place have made.

    Args:
        tensors: The shape and dtype of each tensor, apart from optimizers' slots.
        objects: The state's objects, such as its models, each with its name, outermost first. A conversion has none.
        is_conversion: Whether the tensors are those of a conversion's source.
        class_names: The dotted names of the classes of the objects at each name, outermost first, if they are known.
        configs: In a conversion, the text of each config file that the source recorded, by the name of its model.
        stored: The checkpoint that is being loaded, or the one that a conversion is to be like. A save has none.
        read_file: Gives the contents of a file beside that checkpoint, or among a conversion's assets, such as
            `config.json`. It returns None if there is no such file.
        trace_rules: Takes rules that might be proposed, and follows them with the user's later ones, passing over any
            of those that do not fit. It returns what would become of each name in `tensors`.
        source_of: Takes a name in `tensors`, and says where that tensor comes from.
        other_names: The names of the plain values, the optimizers and their slots.
    """

    tensors: Mapping[str, StoredTensor]
    objects: Sequence[tuple[str, object]]
    is_conversion: bool
    class_names: Mapping[str, Sequence[str]]
    configs: Mapping[str, Mapping[str, str]]
    stored: Metadata | None
    read_file: Callable[[str], bytes | None]
    trace_rules: Callable[[Sequence[Rule]], Mapping[str, Trial]]
    source_of: Callable[[str], TensorSource]
    other_names: Collection[str]


@dataclass(frozen=True)
class Proposal:
    """The rules for the models that a provider knows. One that matches nothing is dropped.

    Args:
        rules: They take the place of `"auto"`.
        last_rules: They come after all the user's rules, and so go by the names that are stored.
        notes: A sentence on each thing that was guessed.
        spare: For a load, the stored names that a strict load need not take. The report lists them as unused.
        absent: For a load, the tensors and values that the checkpoint may rightly lack. They are then left as they are.
        omitted_ties: For a load, each stored name that the checkpoint omits, with the one that has its data.
        aliases: For a save or an export to `hf`, the names in `tensors` to leave out, in order, if their tensor is
            saved under another.
    """

    rules: Sequence[Rule] = ()
    last_rules: Sequence[Rule] = ()
    notes: Sequence[str] = ()
    spare: Sequence[str] = ()
    absent: Sequence[str] = ()
    omitted_ties: Mapping[str, str] = field(default_factory=dict)
    aliases: Sequence[str] = ()


@dataclass(frozen=True)
class RuleProvider:
    """A source of ready rules. A plugin declares it through the hook `hyperpar_rule_providers`.

    Args:
        name: What it knows, such as `transformers`.
        propose: Returns None if the request holds no model that it knows. It is called for every save and load, on
            every rank, so it must be quick and must not communicate. It raises `InvalidValueError` if it knows the
            model, and no rules can express how that is stored.
        propose_for_like: For a conversion that has a `like`, it is called after every provider's `propose`. It takes
            the source as it is before any rule, with all the rules so far as the later ones, and the like as if that
            were a source. Only the `last_rules` and the `notes` of its result are used.
    """

    name: str
    propose: Callable[[RuleRequest], Proposal | None]
    propose_for_like: Callable[[RuleRequest, RuleRequest], Proposal | None] | None = None
