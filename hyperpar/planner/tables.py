"""Reads a table that has a model and a run in each row, for estimating many runs at once and for calibrating."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec

from hyperpar.errors import HyperparError
from hyperpar.planner.catalog import Catalog
from hyperpar.planner.csv_files import read_rows
from hyperpar.planner.hardware import Hardware
from hyperpar.planner.model import Model
from hyperpar.planner.parsers import megatron, megatron_settings
from hyperpar.planner.parsers.reading import read_config
from hyperpar.planner.parsers.section import REQUIRED, Section
from hyperpar.planner.parsers.shell_flags import flags_of
from hyperpar.planner.partition import partitions_of
from hyperpar.planner.run import Run
from hyperpar.planner.settings import complete_run
from hyperpar.planner.transformer import (
    Experts,
    Latent,
    Layer,
    language_model,
    usual_head_size,
    with_biases,
    with_experts,
)

_ASSUMED_VOCAB_SIZE = 32000

# The column that gives each setting.
_SIZE_COLUMNS = {
    "seq_len": "seq",
    "global_batch": "gbs",
    "micro_batch": "mbs",
    "dp_shard": "fsdp",
    "devices": "devices",
    "dp": "dp",
    "tp": "tp",
    "pp": "pp",
    "vpp": "vpp",
    "cp": "cp",
    "ep": "ep",
    "etp": "etp",
}
# The kind of recomputation that each of MaxText's policies is costed as.
_REMAT_POLICIES = {"minimal": "selective", "qkv_proj_offloaded": "full"}
# A default for one of these columns is only a guess at the model, so the user is told of it.
_GUESSED_COLUMNS = ("vocab", "ffn", "tied")


@dataclass(frozen=True)
class Row:
    """One row of a table.

    Attributes:
        id: Its `id` cell, or else its line number.
        model: The model that it describes.
        run: The run that it describes.
        hardware: The kind of device that the run was on.
        cells: All of its cells, by column.
        defaulted: What was assumed of the run and the model.
    """

    id: str
    model: Model
    run: Run
    hardware: Hardware
    cells: Section
    defaulted: dict[str, Any]

    def measured(self, column: str) -> float | None:
        """Returns the number in a column of measurements, or None if the cell is empty."""
        value: float | None = self.cells.number(column, default=None)
        return value


class BadRow(NamedTuple):
    """A row that cannot be read, and the reason."""

    id: str
    error: HyperparError


def read_table(path: str | os.PathLike[str], catalog: Catalog) -> list[Row | BadRow]:
    """Reads every row. One that is wrong does not stop the others from being read."""
    rows: list[Row | BadRow] = []
    for line, values in read_rows(str(path)):
        row_id = values.get("id") or str(line)
        cells = Section(values, f"{path}, line {line}", remedy="fill in the column {key}")
        try:
            rows.append(_row(row_id, cells, os.path.dirname(path), catalog))
        except HyperparError as error:
            rows.append(BadRow(row_id, error))
    return rows


def _row(row_id: str, cells: Section, folder: str, catalog: Catalog) -> Row:
    hardware = catalog.hardware(cells.text("hardware"))
    flag_words = _flag_words(cells)
    flags = Section(flags_of(flag_words), cells.file)
    settings = _settings(cells, flags, hardware, catalog)

    names_a_config = "layers" not in cells and cells.text("model", default="").endswith(".json")
    if names_a_config:
        model = read_config(os.path.join(folder, cells.text("model")), launch_flags=flag_words).model
    else:
        model = _model(cells, flags)
        # The flags only refine what the columns say, so a partition that cannot be read is left out.
        with suppress(HyperparError):
            settings |= megatron_settings.partition_settings(flags, len(model.main.layers), settings["pp"] or 1)
        settings["etp"] = settings["etp"] or flags.size("expert-tensor-parallel-size", default=None)

    # A slice of TPUs is what the formulas call a node.
    slices = cells.size("slices", default=None)
    if slices:
        hardware = msgspec.structs.replace(hardware, node_size=max(1, cells.size("devices") // slices))

    run, defaulted = complete_run(model, settings)
    # A wrong partition must fail here, as this row's error, rather than later when all rows are costed together.
    partitions_of(model, run)
    guessed = {column: cells.defaulted[column] for column in _GUESSED_COLUMNS if column in cells.defaulted}
    return Row(row_id, model, run, hardware, cells, defaulted | guessed)


def _flag_words(cells: Section) -> list[str]:
    """The cell holds Megatron's flags as on a command line, or as words such as `num-layers=2` without the dashes."""
    words: list[str] = cells.text("flags", default="").split()
    if words and words[0].startswith("--"):
        return words
    return [f"--{word}" for word in words]


def _settings(cells: Section, flags: Section, hardware: Hardware, catalog: Catalog) -> dict[str, Any]:
    settings = {name: cells.size(column, default=None) for name, column in _SIZE_COLUMNS.items()}
    # A row that names a config may take its sequence length from there.
    settings["seq_len"] = cells.size("seq", default=REQUIRED if "layers" in cells else None)
    settings["global_batch"] = cells.size("gbs")

    attention = cells.choice("attention", ("flash", "unfused", "default"), default="flash")
    flash_is_default = hardware.runtime == "megatron"
    settings["flash_attention"] = attention == "flash" or (attention == "default" and flash_is_default)
    settings |= _recomputation(cells, chunk_count=settings["vpp"] or 1)
    settings["runtime"] = catalog.runtime_name(cells.text("framework", default=hardware.runtime))
    settings["zero"] = cells.size("zero", default=None, least=0)
    settings["sequence_parallel"] = cells.flag("sp", default=None)
    # What follows a hyphen, as in "fp8-hybrid", is a recipe, which the formulas do not tell apart.
    settings["dtype"] = cells.text("dtype", default="bf16").lower().partition("-")[0]
    settings["tp_overlap"] = megatron_settings.overlaps_tp(flags) or "asyncTP" in cells.text("features", default="")
    return settings


def _recomputation(cells: Section, chunk_count: int) -> dict[str, Any]:
    """Reads a cell such as "selective", or "full:block:4" for four layers in each virtual chunk."""
    kind, _, detail = cells.text("recompute", default="none").lower().partition(":")
    settings = {"recompute": _REMAT_POLICIES.get(kind, kind)}
    method, _, layers_per_chunk = detail.partition(":")
    if method == "block" and layers_per_chunk.isdecimal():
        settings["recompute_layers"] = int(layers_per_chunk) * chunk_count
    return settings


def _model(cells: Section, flags: Section) -> Model:
    hidden_size = cells.size("hidden")
    heads = cells.size("heads")
    layer_count = cells.layer_count("layers")
    dense_layer = _with_latent(_dense_layer(cells, hidden_size, heads), cells, flags)
    layers = [dense_layer] * layer_count

    expert_count = cells.size("experts", default=0, least=0)
    if expert_count:
        # Some tools write -1 for none.
        shared_ffn_size = max(0, cells.size("shared_ffn", default=0, least=-1))
        dense_layers = max(0, cells.size("dense_layers", default=0, least=-1))
        top_k = cells.size("topk", default=2)
        ffn_size = cells.size("moe_ffn", default=dense_layer.ffn_size)
        layers = with_experts(layers, Experts(expert_count, top_k, ffn_size, shared_ffn_size), dense_layers)

    vocab_size = cells.size("vocab", default=_ASSUMED_VOCAB_SIZE)
    module = language_model("model", layers, vocab_size, tied=cells.flag("tied", default=False))
    return Model((module,))


def _dense_layer(cells: Section, hidden_size: int, heads: int) -> Layer:
    """A gated layer is taken to be like Llama's, and any other like GPT's, with biases and LayerNorm."""
    gated = cells.flag("gated_mlp", default=True)
    layer = Layer(
        hidden_size=hidden_size,
        heads=heads,
        kv_heads=cells.size("kv_heads", default=heads),
        head_size=cells.size("head_dim", default=usual_head_size(hidden_size, heads)),
        ffn_size=cells.size("ffn", default=4 * hidden_size),
        gated=gated,
        norm_bias=not gated,
    )
    return layer if gated else with_biases(layer)


def _with_latent(layer: Layer, cells: Section, flags: Section) -> Layer:
    """Latent attention is stated by the flags, or in a cell such as "kv_lora=512 rope=64 nope=128 v=128"."""
    if "mla" not in cells:
        return megatron.with_latent(layer, flags)

    values = {}
    for word in cells.text("mla").split():
        key, _, value = word.partition("=")
        values[key] = value
    sizes = Section(values, cells.file)
    latent = Latent(
        kv_rank=sizes.size("kv_lora"),
        q_rank=sizes.size("q_lora", default=0, least=0),
        rope_size=sizes.size("rope"),
        value_size=sizes.size("v"),
    )
    return replace(layer, head_size=sizes.size("nope"), latent=latent)
