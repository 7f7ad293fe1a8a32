"""A manifest as the metadata that every format shows."""

from collections.abc import Sequence

from hyperpar.errors import DamagedError, InvalidValueError
from hyperpar.formats.dropped_names import note_on_guessed_tie
from hyperpar.formats.native.manifest import OpenedManifest
from hyperpar.formats.native.schema import Manifest
from hyperpar.formats.optimizers import ALL_CONVENTIONS, MINDSPORE, OPTAX, TORCH
from hyperpar.formats.registry import NATIVE_NAME
from hyperpar.metadata import Metadata, StoredTensor
from hyperpar.platform import codec

_CONVENTIONS_BY_PLATFORM = {"torch": TORCH, "jax": OPTAX, "mindspore": MINDSPORE}


def metadata_of(manifest: OpenedManifest, location: str) -> Metadata:
    body = manifest.body
    try:
        values = {name: codec.decode(value) for name, value in body.values.items()}
    except InvalidValueError as error:
        raise DamagedError(f"the manifest in {location} is damaged: {error}") from None

    entries = body.tensors | {alias: body.tensors[name] for alias, name in body.ties.items()}
    types = {entry: StoredTensor(body.tilings[entry.tiling].shape, entry.dtype) for entry in set(entries.values())}
    tilings = {entry.tiling: body.tilings[entry.tiling] for entry in types}
    sharded = {number for number, tiling in tilings.items() if tiling.count and tiling.holders != body.world_size}
    guessed = {alias: body.ties[alias] for alias in body.guessed_ties if alias in body.ties}
    return Metadata(
        format=NATIVE_NAME,
        location=location,
        tensors={name: types[entry] for name, entry in entries.items()},
        ties=body.ties,
        guessed_ties=frozenset(guessed),
        notes=tuple(note_on_guessed_tie(location, alias, kept) for alias, kept in guessed.items()),
        values=values,
        step=body.step,
        details={"version": manifest.version, "platform": body.platform, "world_size": body.world_size},
        fingerprint=manifest.checksum,
        optimizer_conventions=_optimizer_conventions(body),
        optional=frozenset(body.optional),
        keeps_vacancies=not _is_from_another_format(body),
        sharded=frozenset([name for name, entry in entries.items() if entry.tiling in sharded]),
        per_rank=body.per_rank,
        origins=body.origins,
        containers=body.containers,
        native_names=body.native_names,
        native_optimizers=body.native_optimizers,
        configs=body.configs,
        outlines=body.outlines,
        tensor_platform=_tensor_platform(body),
        requires=body.requires,
    )


def _tensor_platform(manifest: Manifest) -> str | None:
    is_converted = manifest.optimizer_conventions is not None
    if is_converted:
        return None
    return manifest.main_platform if "+" in manifest.platform else manifest.platform


def _is_from_another_format(manifest: Manifest) -> bool:
    """Only a conversion records conventions, and only hyperpar's own format gives it containers to pass on."""
    return manifest.optimizer_conventions is not None and not manifest.containers


def _optimizer_conventions(manifest: Manifest) -> Sequence[str]:
    """A program may have saved an optimizer's own `state_dict`, which then has its framework's names."""
    if manifest.optimizer_conventions is not None:
        return manifest.optimizer_conventions
    platforms = manifest.platform.split("+")
    if all(platform in _CONVENTIONS_BY_PLATFORM for platform in platforms):
        return [_CONVENTIONS_BY_PLATFORM[platform] for platform in platforms]
    return ALL_CONVENTIONS  # NumPy arrays may have come from any framework
