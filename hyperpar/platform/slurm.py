"""Slurm's compressed lists."""

import re

from hyperpar.errors import PlatformError

_HOST = r"(?:[\w.-]|\[[0-9]+(?:-[0-9]+)?(?:,[0-9]+(?:-[0-9]+)?)*\])+"


def first_host(variable: str, node_list: str) -> str:
    """`gpu08` for `gpu[08-11,15],cpu1`."""
    match = re.fullmatch(rf"({_HOST})(?:,{_HOST})*", node_list)
    if match is None:
        raise PlatformError(f"{variable} must be a node list such as gpu[01-04]; found {node_list!r}. Set MASTER_ADDR")
    return re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", match[1])


def tasks_on_node(variable: str, counts: str, node: int) -> int:
    """2 for nodes 0 to 2 of `2(x3),1`, and 1 for node 3."""
    nodes_seen = 0
    for item in counts.split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:\(x([0-9]{1,9})\))?", item)
        if match is None:
            break
        nodes_seen += int(match[2] or 1)
        if node < nodes_seen:
            return int(match[1])
    raise PlatformError(f"{variable} must be a list such as 2(x3),1 that covers SLURM_NODEID={node}; found {counts!r}")
