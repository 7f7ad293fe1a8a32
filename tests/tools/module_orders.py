"""Finds the order in which transformers builds each family's modules.

Run it to rewrite hyperpar's table of that. Run it with transformers 4 to record what that release built otherwise.
"""

import json
import warnings
from importlib.resources import files
from itertools import combinations

import torch
import transformers
from transformers.models.auto import modeling_auto

TABLE = files("hyperpar.formats.trainer") / "module_orders.json"
EARLIER_TABLE = files("hyperpar.formats.trainer") / "earlier_orders.json"
TASKS = (
    "CAUSAL_LM",
    "MASKED_LM",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SEQUENCE_CLASSIFICATION",
    "TOKEN_CLASSIFICATION",
    "QUESTION_ANSWERING",
    "IMAGE_CLASSIFICATION",
    "IMAGE_TEXT_TO_TEXT",
    "SPEECH_SEQ_2_SEQ",
    "CTC",
)


def class_names_by_family():
    found = {}
    for task in TASKS:
        for family, names in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES", {}).items():
            found.setdefault(family, []).extend([names] if isinstance(names, str) else names)
    return {family: list(dict.fromkeys(names)) for family, names in sorted(found.items())}


def sibling_orders(parameter_names):
    """The children of each module that has several, as text. Numbered children need no table."""
    children = {}
    for name in parameter_names:
        parts = name.split(".")
        for depth, part in enumerate(parts):
            if not part.isdigit():
                children.setdefault(tuple(parts[:depth]), {})[part] = None
    orders = {" ".join(siblings) for siblings in children.values() if len(siblings) > 1}
    return orders - {"weight bias"}


def orders_of(family, class_names):
    orders = set()
    for class_name in class_names:
        try:
            with torch.device("meta"), warnings.catch_warnings(action="ignore"):
                model = getattr(transformers, class_name)(transformers.AutoConfig.for_model(family))
        except Exception:  # some families need another library, or have no default for a part of their config
            continue
        orders |= sibling_orders(name for name, _ in model.named_parameters(remove_duplicate=False))
    return sorted(orders)


def pairs(orders):
    return {pair for order in orders for pair in combinations(order.split(), 2)}


def write_table(table):
    lines = [f"{json.dumps(family)}: {json.dumps(orders)}" for family, orders in table.items() if orders]
    TABLE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_differences(table, release):
    differences = {}
    for family, orders in json.loads(TABLE.read_text()).items():
        reversed_pairs = {(second, first) for first, second in pairs(orders)} - pairs(orders)
        differing = [order for order in table.get(family, ()) if pairs([order]) & reversed_pairs]
        if differing:
            differences[family] = differing
    earlier = json.loads(EARLIER_TABLE.read_text()) | {release: differences}
    EARLIER_TABLE.write_text(json.dumps(earlier, indent=1, sort_keys=True) + "\n")


def main():
    transformers.logging.set_verbosity_error()
    table = {family: orders_of(family, names) for family, names in class_names_by_family().items()}
    major, minor, *_ = transformers.__version__.split(".")
    if major == "4":
        write_differences(table, f"{major}.{minor}")
    else:
        write_table(table)


if __name__ == "__main__":
    main()
