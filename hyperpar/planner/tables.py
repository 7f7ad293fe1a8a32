"""Tables of runs, one to a row, as for estimating many at once and for calibrating."""

import csv
import io
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from hyperpar.errors import HyperparError, InvalidValueError
from hyperpar.planner.catalog import Catalog
from hyperpar.planner.cost.columns import Columns
from hyperpar.planner.cost.pipeline import Pipeline
from hyperpar.planner.hardware import Hardware
from hyperpar.planner.model import Model
from hyperpar.planner.parsers import megatron, read_config
from hyperpar.planner.parsers.documents import Section
from hyperpar.planner.parsers.shell import flags_of
from hyperpar.planner.partition import partitions_of
from hyperpar.planner.run import Run
from hyperpar.planner.settings import complete_run
from hyperpar.planner.transformer import Experts, Latent, Layer, language_model
from hyperpar.text_files import read_text

MAX_TABLE_BYTES = 64 << 20
_ASSUMED_VOCABULARY = 32000
_RECOMPUTATION = {"minimal": "selective", "qkv_proj_offloaded": "full"}
_SIZES = {"seq": "seq_len", "gbs": "global_batch", "mbs": "micro_batch", "fsdp": "dp_shard"} | {
    name: name for name in ("devices", "dp", "tp", "pp", "vpp", "cp", "ep", "etp")
}


@dataclass(frozen=True)
class Row:
    id: str
    model: Model
    run: Run
    hardware: Hardware
    cells: Section
    defaulted: dict[str, Any]

    def measured(self, column: str) -> float | None:
        value: float | None = self.cells.number(column, default=None)
        return value


@dataclass(frozen=True)
class Group:
    """Rows that can be costed together."""

    positions: list[int]
    pipeline: Pipeline
    runs: Columns
    hardware: Hardware
    runtime: str


def read_table(path: str | os.PathLike[str], catalog: Catalog) -> list[Row | tuple[str, HyperparError]]:
    """A row that cannot be read gives its id and the reason."""
    rows: list[Row | tuple[str, HyperparError]] = []
    for line, cells in _records(str(path)):
        name = cells.get("id") or str(line)
        try:
            rows.append(
                _row(name, Section(cells, f"{path}, line {line}", remedy="fill in the column {key}"), path, catalog)
            )
        except HyperparError as error:
            rows.append((name, error))
    return rows


def grouped(rows: Sequence[Row], catalog: Catalog) -> list[Group]:
    members: dict[Any, list[int]] = {}
    for position, row in enumerate(rows):
        run = row.run
        members.setdefault((row.model, row.hardware, run.runtime, run.pp, run.vpp, run.partition), []).append(position)
    groups = []
    for positions in members.values():
        first = rows[positions[0]]
        by_weights = catalog.constants(first.hardware, first.run.runtime).splits_by_weights
        pipeline = Pipeline(first.model, partitions_of(first.model, first.run, by_weights))
        runs = Columns.of([rows[position].run for position in positions])
        groups.append(Group(positions, pipeline, runs, first.hardware, first.run.runtime))
    return groups


def _records(path: str) -> Iterator[tuple[int, dict[str, str]]]:
    lines = read_text(path, MAX_TABLE_BYTES).splitlines(keepends=True)
    start = next(
        (
            at
            for at, line in enumerate(lines[:20])
            if re.search(r"(?i)\bhardware\b.*\bseq\b|\bseq\b.*\bhardware\b", line)
        ),
        None,
    )
    if start is None:
        raise InvalidValueError(
            f"{path} is no table of runs: expected a header with columns such as hardware, seq and gbs"
        )
    delimiter = max(",;\t|", key=lines[start].count)
    reader = csv.reader(io.StringIO("".join(lines[start:])), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header = [re.sub(r"[\s-]+", "_", name.strip().lower()) for name in next(reader)]
        if repeated := [name for name in header if name and header.count(name) > 1]:
            raise InvalidValueError(f"{path} has the column {repeated[0]} twice; remove one")
        for cells in reader:
            if not any(map(str.strip, cells)) or cells[0].startswith("#"):
                continue
            if any(map(str.strip, cells[len(header) :])):
                raise InvalidValueError(f"{path}, line {start + reader.line_num}: more cells than the header has")
            yield (
                start + reader.line_num,
                {name: cell.strip() for name, cell in zip(header, cells, strict=False) if cell.strip()},
            )
    except csv.Error as error:
        raise InvalidValueError(f"{path}, line {start + reader.line_num}, is not valid CSV: {error}") from None


def _row(name: str, cells: Section, path: str | os.PathLike[str], catalog: Catalog) -> Row:
    hardware = catalog.hardware(cells.text("hardware"))
    words = cells.text("flags", default="").split()
    words = words if words and words[0].startswith("--") else [f"--{word}" for word in words]
    flags = Section(flags_of(words), cells.file)
    settings = {field: cells.size(column, default=None) for column, field in _SIZES.items()}
    settings |= {
        "seq_len": cells.size("seq", default=None if "layers" not in cells else ...),
        "global_batch": cells.size("gbs"),
    }
    attention = cells.choice("attention", ("flash", "unfused", "default"), "flash")
    kind, _, detail = cells.text("recompute", default="none").lower().partition(":")
    settings |= {
        "recompute": _RECOMPUTATION.get(kind, kind),
        "runtime": catalog.runtime_name(cells.text("framework", default=hardware.runtime)),
        "zero": cells.size("zero", default=None, least=0),
        "sequence_parallel": cells.flag("sp", default=None),
        "flash_attention": attention == "flash" or (attention == "default" and hardware.runtime == "megatron"),
        "dtype": cells.text("dtype", default="bf16").lower().partition("-")[0],
        "tp_overlap": megatron.overlaps_tp(flags) or "asyncTP" in cells.text("features", default=""),
    }
    if detail.startswith("block:") and detail[6:].isdecimal():
        settings["recompute_layers"] = int(detail[6:]) * (settings["vpp"] or 1)
    if "layers" not in cells and cells.text("model", default="").endswith(".json"):
        model = read_config(os.path.join(os.path.dirname(path), cells.text("model")), launch_flags=words).model
    else:
        model = _language_model(cells, flags)
        with suppress(HyperparError):
            settings |= megatron.partition_settings(flags, len(model.main.layers), settings["pp"] or 1)
        settings["etp"] = settings["etp"] or flags.size("expert-tensor-parallel-size", default=None)
    if slices := cells.size("slices", default=None):
        hardware = msgspec.structs.replace(hardware, node_size=max(1, cells.size("devices") // slices))
    run, defaulted = complete_run(model, settings)
    partitions_of(model, run)
    assumed = {key: cells.defaulted[key] for key in ("vocab", "ffn", "tied") if key in cells.defaulted}
    return Row(name, model, run, hardware, cells, defaulted | assumed)


def _language_model(cells: Section, flags: Section) -> Model:
    hidden, heads, count = cells.size("hidden"), cells.size("heads"), cells.layer_count("layers")
    gated = cells.flag("gated_mlp", default=True)
    sizes = (
        hidden,
        heads,
        cells.size("kv_heads", default=heads),
        cells.size("head_dim", default=max(1, hidden // heads)),
    )
    dense = Layer(
        *sizes,
        cells.size("ffn", default=4 * hidden),
        gated,
    )
    dense = dense if gated else replace(dense, qkv_bias=True, out_bias=True, mlp_bias=True, norm_bias=True)
    if "mla" in cells:
        mla = Section(dict(word.partition("=")[::2] for word in cells.text("mla").split()), cells.file)
        latent = Latent(mla.size("kv_lora"), mla.size("q_lora", default=0, least=0), mla.size("rope"), mla.size("v"))
        dense = replace(dense, head_size=mla.size("nope"), latent=latent)
    else:
        dense = megatron.with_latent(dense, flags)
    layers = [dense] * count
    if experts := cells.size("experts", default=0, least=0):
        shared, first = (max(0, cells.size(column, default=0, least=-1)) for column in ("shared_ffn", "dense_layers"))
        routed = Experts(experts, cells.size("topk", default=2), cells.size("moe_ffn", default=dense.ffn_size), shared)
        layers[first:] = [replace(dense, experts=routed)] * len(layers[first:])
    vocabulary = cells.size("vocab", default=_ASSUMED_VOCABULARY)
    return Model((language_model("model", layers, vocabulary, tied=cells.flag("tied", default=False)),))
