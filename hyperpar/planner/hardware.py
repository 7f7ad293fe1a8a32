"""Hardware, runtimes and their fitted constants. All are data: see `data/`, which a user's file extends."""

import os
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from hyperpar.errors import InvalidValueError
from hyperpar.text_files import parse_toml, read_text

T = TypeVar("T")
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e9)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
ENVIRONMENT_VARIABLE = "HYPERPAR_HARDWARE"


class Hardware(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    tflops: Positive
    """Dense, in bfloat16."""
    memory_gib: Positive
    memory_gb_per_s: Positive
    link_gb_per_s: Positive
    """One device's, in one direction, within a node."""
    network_gb_per_s: Positive
    """Likewise, between nodes."""
    node_size: Annotated[int, msgspec.Meta(ge=1)] = 8
    runtime: str = "megatron"
    """The one assumed for a config that implies none."""
    family: str = ""
    """Devices of one family share fitted constants, unless some are given under a device's own name."""
    aliases: tuple[str, ...] = ()
    source: str = ""

    @property
    def capacity_bytes(self) -> int:
        return int(self.memory_gib * 2**30)


class Constants(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How one runtime uses one kind of hardware. docs/cost-model.md says where each enters."""

    weight_bytes: Amount = 2
    gradient_bytes: Amount = 4
    optimizer_bytes: Amount = 12
    gather_bytes: Amount = 0
    splits_by_weights: bool = False
    selective_keeps: Fraction = 1
    selective_redoes: Fraction = 0

    activation_scale: Positive = 1
    working_layers: Amount = 0.5
    logit_bytes: Amount = 6
    gradient_scratch: Amount = 1
    fragmentation: Amount = 0.06
    reserved_gib: Amount = 2

    matmul_efficiency: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.8
    matmul_half_size: Amount = 100
    attention_efficiency: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.6
    expert_efficiency: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.8
    fp8_speedup: Positive = 1.3
    memory_passes: Amount = 4
    score_passes: Amount = 3
    logit_passes: Amount = 3
    optimizer_passes: Amount = 3
    launch_seconds: Amount = 1e-3
    pipelined_peer_seconds: Amount = 0
    link_efficiency: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.7
    network_efficiency: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.7
    port_scaling: Fraction = 1
    network_latency: Amount = 2e-5
    congestion: Amount = 0.05
    zero_slowdown: Positive = 1
    send_seconds: Amount = 1e-4
    tp_overlap: Fraction = 0.5
    dp_overlap: Fraction = 0.6


class _File(msgspec.Struct, forbid_unknown_fields=True):
    hardware: dict[str, dict[str, Any]] = {}
    runtime: dict[str, dict[str, Any]] = {}
    fitted: dict[str, dict[str, dict[str, Any]]] = {}


class Catalog:
    """The built-in data, then the files in HYPERPAR_HARDWARE, then `paths`. Later values win."""

    def __init__(self, *paths: str | os.PathLike[str]) -> None:
        self._hardware: dict[str, dict[str, Any]] = {}
        self._runtimes: dict[str, dict[str, Any]] = {}
        self._fitted: dict[tuple[str, str], dict[str, Any]] = {}
        own = [*filter(None, os.environ.get(ENVIRONMENT_VARIABLE, "").split(os.pathsep)), *paths]
        for file in (*_built_in(), *map(_read, own)):
            for name, fields in file.hardware.items():
                fields = dict(fields)
                base = (
                    self._hardware.get(name, {})
                    if "like" not in fields
                    else self._fields(fields.pop("like")) | {"aliases": ()}
                )
                self._hardware[name] = {"family": name} | base | fields | {"name": name}
            for name, fields in file.runtime.items():
                self._runtimes[name] = self._runtimes.get(name, {}) | fields
            for runtime, families in file.fitted.items():
                for family, fields in families.items():
                    self._fitted[runtime, family] = self._fitted.get((runtime, family), {}) | fields

    def hardware(self, name: str) -> Hardware:
        return _convert(self._fields(name), Hardware, f"the hardware {name}")

    def runtime_name(self, name: str) -> str:
        found = [own for own, fields in self._runtimes.items() if name.lower() in (own, *fields.get("aliases", ()))]
        if not found:
            raise InvalidValueError(f"there is no runtime {name!r}; the runtimes are: {', '.join(self._runtimes)}")
        return found[0]

    def is_fitted(self, hardware: Hardware, runtime: str) -> bool:
        return any((self.runtime_name(runtime), key) in self._fitted for key in (hardware.family, hardware.name))

    def constants(self, hardware: Hardware, runtime: str) -> Constants:
        runtime = self.runtime_name(runtime)
        fields = self._runtimes[runtime] | self._fitted.get((runtime, hardware.family), {})
        fields |= self._fitted.get((runtime, hardware.name), {})
        fields = {key: value for key, value in fields.items() if key != "aliases"}
        return _convert(fields, Constants, f"the constants of {runtime} on {hardware.name}")

    def _fields(self, name: str) -> dict[str, Any]:
        for own, fields in reversed(self._hardware.items()):
            if _spelling(name) in map(_spelling, (own, *fields.get("aliases", ()))):
                return fields
        raise InvalidValueError(
            f"there is no hardware {name!r}; use one of {', '.join(self._hardware)}, or add it with --hardware-file"
        )


@cache
def _built_in() -> list[_File]:
    return [_read(Path(__file__).with_name("data") / f"{name}.toml") for name in ("hardware", "runtimes", "fitted")]


def _read(path: str | os.PathLike[str]) -> _File:
    return _convert(parse_toml(read_text(path), str(path)), _File, str(path))


def _convert(fields: Mapping[str, Any], kind: type[T], subject: str) -> T:
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidValueError(f"{subject}: {error}") from None


def _spelling(name: object) -> str:
    return re.sub(r"[\s_-]", "", str(name).lower())
