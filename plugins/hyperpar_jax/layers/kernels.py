"""Works out a kernel's layout. With three dims, it may be a convolution's, split heads, or a stack of dense layers.

The bias and the layer's class rule layouts out, and then the names and the stored shape do. If several are still left,
the usual one is taken with a note, or else that is an error.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from hyperpar.checkpoint.rules import Cast, Offset, Rename, Rule, Transpose, Unstack
from hyperpar.errors import InvalidValueError
from hyperpar.layout import Shape
from hyperpar.platform.registry import unwrap_name
from hyperpar_jax.layers.classes import LayerClass, class_of
from hyperpar_jax.layers.layouts import Kind, Layout, layer_shape, possible_layouts
from hyperpar_layers.changes import Change, Changes, rules_for
from hyperpar_layers.names import child_of, last_part, parent_of, some_names
from hyperpar_layers.survey import Survey

_INTO_HEADS = re.compile(r"(query|key|value|q|k|v|qkv)(_proj)?|w[qkv]")
_OUT_OF_HEADS = re.compile(r"(out|output|o)(_proj)?|wo")
_TRANSPOSED_CONV = re.compile(r"deconv|upconv|tconv|conv_?t(r|ranspose)?(?![a-z])|transpose", re.IGNORECASE)


class Kernel(NamedTuple):
    """A module that has a kernel. Its shapes are those of one layer, after the user's `Unstack` rules."""

    name: str
    bias_name: str | None
    own_module_name: str
    """The last part of the module's name in the state, whatever the rules have made of it."""
    layer_class: LayerClass | None
    unstacked: tuple[int, ...]
    shape: Shape
    bias_shape: Shape | None


class Kernels:
    """Takes the modules that have kernels, each as its tensors' names by their last parts.

    `as_rules` makes the rules that an error offers. For a `--like`, they have to lead the other way.
    """

    def __init__(
        self,
        survey: Survey,
        modules: Sequence[Mapping[str, str]],
        as_rules: Callable[[Changes], list[Rule]] = lambda changes: rules_for(changes, ()),
    ) -> None:
        self._as_rules = as_rules
        self._survey = survey
        self._tensors = survey.request.tensors
        self._kernels = {tensors["kernel"]: self._describe(tensors) for tensors in modules}
        self._siblings: dict[str, list[Kernel]] = {}
        for kernel in self._kernels.values():
            self._siblings.setdefault(_grandparent(kernel.name), []).append(kernel)
        self._guessed: list[str] = []
        self._unknown: list[str] = []

    def changes(self, name: str) -> dict[str, Change]:
        """Those of a kernel and its bias; none if this is no standard layer.

        Raises:
            InvalidValueError: If nothing tells which of several layouts it has.
        """
        kernel = self._kernels[name]
        # A second transposition would undo the user's own, and a square matrix would not show it.
        if any(isinstance(rule, Transpose) for rule in self._survey.request.source_of(name).rules):
            return {name: Change(name=_weight_name(name))}
        layouts = self._narrowed(kernel)
        if not layouts:
            self._unknown.append(name)
            return {}
        return self._changes(kernel, layouts[0] if len(layouts) == 1 else self._guess(kernel, layouts))

    def notes(self) -> list[str]:
        notes = []
        stored = self._survey.request.stored
        # A checkpoint that JAX saved has been through the same guess.
        if self._guessed and (stored is None or stored.tensor_platform != "jax"):
            notes.append(
                f"{some_names(self._guessed)}: taken for Conv kernels, though other layers, such as ConvTranspose, "
                "can have the same shapes. Give any other layer rules of its own, before 'auto'"
            )
        if self._unknown:
            notes.append(
                f"{some_names(self._unknown)}: not converted, since no standard layer has such a kernel and bias"
            )
        return notes

    def _describe(self, tensors: Mapping[str, str]) -> Kernel:
        name = tensors["kernel"]
        bias_name = tensors.get("bias")
        source = self._survey.request.source_of(name)
        unstacked = self._unstacked(name)
        bias_shape = None
        if bias_name is not None:
            bias_shape = layer_shape(self._tensors[bias_name].shape, self._unstacked(bias_name))
        return Kernel(
            name=name,
            bias_name=bias_name,
            own_module_name=last_part(parent_of(unwrap_name(source.name))),
            layer_class=class_of(source),
            unstacked=unstacked,
            shape=layer_shape(self._tensors[name].shape, unstacked),
            bias_shape=bias_shape,
        )

    def _unstacked(self, name: str) -> tuple[int, ...]:
        return tuple(rule.dim for rule in self._survey.renamed[name].rules if isinstance(rule, Unstack))

    def _narrowed(self, kernel: Kernel) -> list[Layout]:
        """The layouts that are left, of which no two come to the same."""
        shape = self._tensors[kernel.name].shape
        layouts = list(possible_layouts(shape, kernel.unstacked))
        if kernel.bias_shape is not None:
            layouts = [layout for layout in layouts if layout.bias_shape(shape) == kernel.bias_shape]
        if kernel.layer_class is not None:
            layouts = kernel.layer_class.narrow(layouts, len(kernel.shape))
        layouts = self._as_attention(kernel, layouts) or layouts
        layouts = self._as_stored(kernel, layouts) or layouts

        distinct: dict[Change, Layout] = {}
        for layout in layouts:
            distinct.setdefault(layout.kernel_change(shape), layout)
        return list(distinct.values())

    def _as_attention(self, kernel: Kernel, layouts: Sequence[Layout]) -> list[Layout]:
        """Attention has kernels of [inputs, heads, head size] beside one of [heads, head size, outputs]."""
        siblings = self._siblings[_grandparent(kernel.name)]
        if _INTO_HEADS.fullmatch(kernel.own_module_name):
            input_count = 1
        elif _OUT_OF_HEADS.fullmatch(kernel.own_module_name):
            input_count = 2
        else:
            return []
        if not any(_share_heads(into, out) for into in siblings for out in siblings):
            return []
        split_heads = Layout(Kind.DENSE, kernel.unstacked, len(kernel.shape) - 3, input_count)
        return [split_heads] if split_heads in layouts else []

    def _as_stored(self, kernel: Kernel, layouts: Sequence[Layout]) -> list[Layout]:
        trial = self._survey.renamed[kernel.name]
        stored = next(map(self._survey.checkpoint.tensor, trial.stored), None)
        if stored is None:
            return []
        shape = self._tensors[kernel.name].shape
        keeps_shape = all(isinstance(rule, Rename | Offset | Unstack | Cast) for rule in trial.rules)

        def fits(layout: Layout) -> bool:
            new_shape = layer_shape(layout.kernel_change(shape).new_shape(shape), kernel.unstacked)
            return new_shape == stored.shape if keeps_shape else len(new_shape) == len(stored.shape)

        return list(filter(fits, layouts))

    def _guess(self, kernel: Kernel, layouts: Sequence[Layout]) -> Layout:
        likeliest = layouts[0]
        if likeliest.kind is Kind.CONV and kernel.layer_class is not None:
            return likeliest  # the others are stacks of convolutions with fewer dims
        # Three dims and no bias are as likely to be a scanned dense layer.
        is_bare = len(kernel.shape) == 3 and kernel.bias_shape is None and "conv" not in kernel.own_module_name.lower()
        is_ruled_in = all(layout.kind is not Kind.DENSE for layout in layouts)
        may_be_conv = likeliest.kind is Kind.CONV and (is_ruled_in or not is_bare)
        if not may_be_conv or _TRANSPOSED_CONV.search(kernel.own_module_name):
            raise self._ambiguity(kernel, layouts)
        self._guessed.append(kernel.name)
        return likeliest

    def _ambiguity(self, kernel: Kernel, layouts: Sequence[Layout]) -> InvalidValueError:
        choices = "".join(f"\n  {layout}: {self._as_rules(self._changes(kernel, layout))}" for layout in layouts)
        return InvalidValueError(
            f"'auto' cannot tell what kind of layer {kernel.name} belongs to, since its shape "
            f"{list(self._tensors[kernel.name].shape)} fits several. If the layers are scanned, add an Unstack rule. "
            f"Otherwise put the rules for the right kind just before 'auto' (or last, if that kernel is in --like):"
            f"{choices}"
        )

    def _changes(self, kernel: Kernel, layout: Layout) -> dict[str, Change]:
        of_kernel = layout.kernel_change(self._tensors[kernel.name].shape)
        changes = {kernel.name: of_kernel._replace(name=_weight_name(kernel.name))}
        if kernel.bias_name is not None:
            of_bias = layout._replace(unstacked=self._unstacked(kernel.bias_name))
            change = of_bias.bias_change(self._tensors[kernel.bias_name].shape)
            if change != Change():
                changes[kernel.bias_name] = change
        return changes


def _share_heads(into: Kernel, out: Kernel) -> bool:
    has_names = _INTO_HEADS.fullmatch(into.own_module_name) and _OUT_OF_HEADS.fullmatch(out.own_module_name)
    if not has_names or len(into.shape) != len(out.shape) or len(out.shape) < 3:
        return False
    # Queries that are fused with the keys and values have more heads, but then a bias still shows that they are heads.
    has_split_bias = into.bias_shape is not None and into.bias_shape[-2:] == into.shape[-2:]
    return into.shape[-2:] == out.shape[-3:-1] or (has_split_bias and into.shape[-1] == out.shape[-2])


def _weight_name(kernel_name: str) -> str:
    return child_of(parent_of(unwrap_name(kernel_name)), "weight")


def _grandparent(name: str) -> str:
    return parent_of(parent_of(unwrap_name(name)))
