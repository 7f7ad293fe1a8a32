"""MindSpeed-MM's JSON: finds the modules, puts them in the order that data flows, and reads the run."""

from dataclasses import replace
from itertools import islice
from typing import Any

from hyperpar.errors import InvalidValueError
from hyperpar.planner.model import Block, Model, Module, Partition, Role
from hyperpar.planner.parsers import mindspeed_modules as modules
from hyperpar.planner.parsers.documents import Config, MissingSize, Section, tables_in

_SIGNS = (*modules.LAYER_KEYS, "hidden_size", "model_id")
_NO_WEIGHTS = ("diffusion.", "tmp.", "patch.", "tokenizer.", "loss_cfg.")
_MAX_TABLES = 1000
_ORDER = ("ae", "text_encoder", "vision", "image", "video", "audio")
_TMP = {"mbs": "micro_batch", "seqlen": "seq_len", "gbs": "global_batch"} | {
    name: name for name in ("pp", "dp", "tp", "cp", "vpp", "ep", "etp")
}
_OWN_SIZES = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "ep": "expert_model_parallel_size",
}
_DTYPES = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16", "float16": "fp16", "fp32": "fp32", "float32": "fp32"}


def recognises(top: Section) -> bool:
    return bool(_module_tables(top))


def parse(top: Section, launch: Section) -> Config:
    tables = sorted(_module_tables(top), key=_position)
    roles = [_role(table) for table in tables]
    if "main" not in roles:
        roles[-1] = "main"
    names = [
        table.path.rstrip(".").rpartition(".")[2] or table.text("model_id", default=None) or "model" for table in tables
    ]
    built: list[Module] = []
    for table, role, name in zip(tables, roles, names, strict=True):
        name = table.path.rstrip(".") if names.count(name) > 1 or name.isdecimal() else name
        built.append(_module(table, role, name, launch, built[-1] if built else None))
    return Config(Model(tuple(built)), _settings(top, tables, tables[roles.index("main")]))


def _module_tables(top: Section) -> list[Section]:
    """A table that holds other modules is none itself, unless it has sizes of its own."""
    tables = list(islice(tables_in(top), _MAX_TABLES + 1))
    if len(tables) > _MAX_TABLES:
        raise InvalidValueError(f"{top.file} has more than the limit of {_MAX_TABLES} tables")
    found = [
        table for table in tables if any(key in table for key in _SIGNS) and not table.path.startswith(_NO_WEIGHTS)
    ]
    inner = [
        table for table in found if not any(other.path.startswith(table.path) for other in found if other is not table)
    ]
    sized = [table for table in found if table not in inner and any(key in table for key in modules.LAYER_KEYS)]
    return [*inner, *sized]


def _role(table: Section) -> Role:
    name = table.path.rstrip(".").rpartition(".")[2]
    if any(word in name for word in ("projector", "adapter", "connector")):
        return "projector"
    if "encoder" in table.path or any(word in name for word in ("vision", "audio", "vit", "vae")) or name == "ae":
        return "encoder"
    return "main"


def _position(table: Section) -> tuple[bool, int, bool]:
    words = table.path.replace("vae", "ae")
    branch = next((at for at, word in enumerate(_ORDER) if words.startswith(word) or f".{word}" in words), len(_ORDER))
    return _role(table) == "main", 2 if 2 <= branch <= 4 else branch, _role(table) == "projector"


def _module(table: Section, role: Role, name: str, launch: Section, previous: Module | None) -> Module:
    try:
        if role == "projector":
            module = modules.projector(table, previous)
        elif role == "encoder":
            module = modules.encoder(table)
        elif modules.is_diffusion(table):
            module = modules.diffusion_transformer(table)
        else:
            module = modules.decoder(table, launch)
    except MissingSize as error:
        if role == "main":
            is_stub = not any(key in table for key in (*modules.FFN_KEYS, "vocab_size", "head_dim", "patch_size"))
            raise MissingSize(
                f"{error}. The file is a stub: give the Hugging Face config.json that holds its sizes"
                if is_stub
                else str(error)
            ) from None
        has_layers = role == "encoder" and any(key in table for key in modules.LAYER_KEYS)
        layers = (Block(),) * (table.layer_count(*modules.LAYER_KEYS) if has_layers else 1)
        module = Module(name, layers, uncosted=str(error))
    is_conditioner = table.path.startswith(("ae.", "vae.", "text_encoder."))
    recomputed = table.size("recompute_num_layers", default=None, least=0)
    if recomputed and table.values.get("recompute_method") == "uniform":
        recomputed = len(module.layers)
    module = replace(
        module,
        name=name,
        role=role,
        model_id=table.text("model_id", default=None),
        frozen=table.flag("freeze", default=is_conditioner),
        partition=_partition(table),
        recompute_layers=recomputed if table.values.get("recompute_granularity", "full") == "full" else None,
    )
    if module.partition and (total := sum(map(sum, module.partition))) != len(module.layers):
        raise table.invalid("pipeline_num_layers", f"{len(module.layers)} layers in all, not {total}")
    return module


def _partition(table: Section) -> Partition | None:
    listed = table.sizes("pipeline_num_layers", default=None)
    if listed is None:
        return None
    chunks = listed if isinstance(listed, tuple) and isinstance(listed[0], tuple) else (listed,)
    if not all(
        isinstance(chunk, tuple) and len(chunk) == len(chunks[0]) and all(type(n) is int for n in chunk)
        for chunk in chunks
    ):
        raise table.invalid("pipeline_num_layers", "layers for each stage, or equally long lists of those")
    return chunks


def _settings(top: Section, tables: list[Section], main: Section) -> dict[str, Any]:
    tmp = top.section("tmp")
    settings = {name: tmp.size(key, default=None) for key, name in _TMP.items()}
    for name, key in _OWN_SIZES.items():
        stated = {f"{table.path}{key}": table.size(key) for table in tables if key in table}
        stated |= {f"tmp.{name}": settings[name]} if settings[name] else {}
        if len(set(stated.values())) > 1:
            found = ", ".join(f"{where} is {size}" for where, size in stated.items())
            raise InvalidValueError(f"{top.file} has conflicting parallel sizes: {found}; make them agree")
        settings[name] = next(iter(stated.values()), None)
    dtype = (main.text("params_dtype", default=None) or "").lower().removeprefix("torch.")
    return settings | {
        "seq_len": settings["seq_len"] or main.size("seq_length", default=None),
        "sequence_parallel": main.flag("sequence_parallel", default=None),
        "dtype": _DTYPES.get(dtype),
    }
