"""Ties a leaf of an optimizer's state to its parameter, so that a rule on the parameter applies to it too."""

from typing import NamedTuple

from hyperpar.layout import Shape


class ParameterLink(NamedTuple):
    """For the leaf `optim.exp_avg.layers.0.weight` of the parameter `model.layers.0.weight`."""

    prefix: str
    """`optim.exp_avg.`"""
    model_prefix: str
    """`model.`; empty if the parameter's place in the state is unknown, or is all in `parameter`."""
    parameter: str
    """`layers.0.weight`"""
    parameter_shape: Shape
