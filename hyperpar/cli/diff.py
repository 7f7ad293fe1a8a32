"""`hyperpar diff`."""

from itertools import product

import click

from hyperpar.checkpoint.compare import compare
from hyperpar.checkpoint.locate import open_joined
from hyperpar.cli.output import ANSWER_IS_NO, counted, json_option, print_json, print_line, print_table, rules_option
from hyperpar.formats.reader import Reader
from hyperpar.formats.single_pass import SinglePass

_KINDS = {"only_in_a": "only in A", "only_in_b": "only in B", "type": "shape or dtype", "value": "values"}


@click.command()
@click.argument("a")
@click.argument("b")
@rules_option
@json_option
def diff(a: str, b: str, rules: str | None, as_json: bool) -> None:
    """Compare two checkpoints bit for bit, whatever their layouts."""
    with SinglePass():
        first, second = _comparable_views(open_joined(a, rules), open_joined(b, rules))
        differences = list(compare(first, second))
    unread = [f"{part} in {view.metadata.location}" for view in (first, second) for part in view.metadata.unread]
    if as_json:
        result = {"identical": not differences, "differences": [found._asdict() for found in differences]}
        print_json(result | ({"unread": unread} if unread else {}))
    elif differences:
        print_table(["name", "difference", ""], ([name, _KINDS[kind], detail] for name, kind, detail in differences))
        print_line(counted(len(differences), "difference"))
    else:
        tensors = counted(len(first.metadata.tensors), "tensor")
        values = counted(len(first.metadata.values), "value")
        print_line(f"identical: {tensors} and {values}")
    for part in () if as_json else unread:
        print_line(f"{part} is not compared")
    if differences:
        raise SystemExit(ANSWER_IS_NO)


def _comparable_views(first: Reader, second: Reader) -> tuple[Reader, Reader]:
    """The first views that have a tensor's name in common, as a trainer's step and the model made from it do."""
    for own, other in product([first, *first.other_views()], [second, *second.other_views()]):
        if not own.metadata.tensors.keys().isdisjoint(other.metadata.tensors):
            return own, other
    return first, second
