"""`hyperpar diff`."""

import click

from hyperpar.checkpoint.compare import compare
from hyperpar.checkpoint.locate import open_joined
from hyperpar.cli.output import ANSWER_IS_NO, counted, json_option, print_json, print_line, print_table, rules_option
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
        first = open_joined(a, rules)
        differences = list(compare(first, open_joined(b, rules)))
    if as_json:
        print_json({"identical": not differences, "differences": [found._asdict() for found in differences]})
    elif differences:
        print_table(["name", "difference", ""], ([name, _KINDS[kind], detail] for name, kind, detail in differences))
        print_line(counted(len(differences), "difference"))
    else:
        tensors = counted(len(first.metadata.tensors), "tensor")
        values = counted(len(first.metadata.values), "value")
        print_line(f"identical: {tensors} and {values}")
    if differences:
        raise SystemExit(ANSWER_IS_NO)
