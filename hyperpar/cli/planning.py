"""The options and the rendering that the planner's commands share."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import click
import msgspec

from hyperpar.cli.output import byte_size, print_line, print_table
from hyperpar.errors import InvalidValueError
from hyperpar.planner import Config, Estimate, Model, read_config
from hyperpar.planner.partition import offsets
from hyperpar.planner.run import run_problems
from hyperpar.planner.tables import Row

Decorator = Callable[[Any], Any]
COUNT = click.IntRange(1)
_BAR_WIDTH = 40
_MARKS = "#=+*o~."


def _stacked(*decorators: Decorator) -> Decorator:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _pairs(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any]:
    pairs = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals:
            raise click.BadParameter(f"expected KEY=VALUE, found {text!r}")
        try:
            pairs[key] = json.loads(value)
        except ValueError:
            pairs[key] = value
    return pairs


def _numbers(context: click.Context, option: click.Parameter, text: str | None) -> Any:
    if text is None or (option.name == "partition" and text in ("even", "balanced")):
        return text
    try:
        numbers = tuple(map(int, text.split(",")))
    except ValueError:
        raise click.BadParameter(f"expected numbers such as 6,8,8,6, found {text!r}") from None
    return numbers[0] if len(numbers) == 1 and option.name != "partition" else numbers


hardware_file_option = click.option(
    "--hardware-file", "hardware_files", metavar="FILE", multiple=True, help="More hardware or constants, in TOML."
)
config_options = _stacked(
    click.option("--launch", metavar="SCRIPT", help="A launch script whose flags complete CONFIG. It is not run."),
    click.option(
        "--set", "overrides", metavar="KEY=VALUE", multiple=True, callback=_pairs, help="Change a key of CONFIG."
    ),
    click.option("--module-seq-len", metavar="MODULE=N", multiple=True, callback=_pairs, help="One module's tokens."),
)
run_options = _stacked(
    click.option("--hardware", help="Such as H100-80GB, A100-80GB, B200, TPU-v5p or Ascend-A2."),
    hardware_file_option,
    click.option("--devices", type=COUNT),
    click.option("--global-batch", "--gbs", type=COUNT, help="In sequences."),
    click.option("--seq-len", type=COUNT),
    click.option("--micro-batch", "--mbs", type=COUNT),
    *(
        click.option(f"--{name}", type=COUNT, help=f"{title}.")
        for name, title in {
            "dp": "Data-parallel size",
            "tp": "Tensor-parallel size",
            "pp": "Pipeline stages",
            "vpp": "Virtual chunks on each stage",
            "cp": "Context-parallel size",
            "ep": "Expert-parallel size",
            "etp": "Tensor-parallel size of the experts",
        }.items()
    ),
    click.option("--zero", type=click.IntRange(0, 3), help="ZeRO stage; 3 is FSDP."),
    click.option("--sequence-parallel/--no-sequence-parallel", default=None),
    click.option("--schedule", type=click.Choice(["1f1b", "gpipe"], case_sensitive=False)),
    click.option("--partition", callback=_numbers, help="even, balanced, or each stage's layers: 6,8,8,6."),
    click.option("--recompute", type=click.Choice(["none", "selective", "full"], case_sensitive=False)),
    click.option("--recompute-layers", callback=_numbers, help="How many on a stage: 4, or 4,2,0,0."),
    click.option("--flash-attention/--no-flash-attention", default=None),
    click.option("--dtype", type=click.Choice(["bf16", "fp16", "fp8", "fp32"], case_sensitive=False)),
    click.option("--tp-overlap/--no-tp-overlap", default=None, help="Overlap tensor-parallel communication."),
    click.option("--runtime", help="megatron, mindspeed, nanotron, fsdp, torchtitan or maxtext."),
    click.option("--chart", metavar="FILE", help="Draw memory and time; needs hyperpar[plots]."),
)


def configured(path: str, options: dict[str, Any]) -> Config:
    """Takes `config_options` out of `options`."""
    config = read_config(path, launch=options.pop("launch"), overrides=options.pop("overrides"))
    lengths, names = options.pop("module_seq_len"), [module.name for module in config.model.modules]
    for name, length in lengths.items():
        if name not in names or type(length) is not int or length < 1:
            raise InvalidValueError(f"--module-seq-len takes one of {names} and a number, found {name}={length}")
    if options.get("seq_len"):
        lengths.setdefault(config.model.main.name, None)
    if options.get("recompute_layers") is not None:
        options["recompute"] = options["recompute"] or "full"
    modules = [replace(module, seq_len=lengths.get(module.name, module.seq_len)) for module in config.model.modules]
    if options.get("recompute"):
        modules = [replace(module, recompute_layers=None) for module in modules]
    return replace(config, model=Model(tuple(modules)))


def stated(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value is not None}


def estimate_json(result: Estimate) -> dict[str, Any]:
    return {
        **msgspec.to_builtins(result.run),
        "hardware": result.hardware.name,
        "devices": result.run.devices,
        "step_seconds": result.step_seconds,
        "peak_bytes": result.peak_bytes,
        "needed_bytes": result.needed_bytes,
        "fits": result.fits,
        "tokens_per_second": result.tokens_per_second,
        "mfu": result.mfu,
        "time": result.time,
        "stages": [asdict(stage) | {"peak_bytes": stage.peak_bytes} for stage in result.stages],
        "partitions": result.partitions,
        "offsets": {name: offsets(partition) for name, partition in result.partitions.items()},
        "uncosted": result.uncosted,
    }


def print_estimate(result: Estimate) -> None:
    parts, capacity = [*result.stages[0].memory, "overhead"], result.hardware.capacity_bytes
    rows = []
    for number, stage in enumerate(result.stages):
        sizes = [*stage.memory.values(), stage.overhead_bytes]
        layers = "+".join(map(str, stage.layers.values()))
        bar = _bar(sizes, max(capacity, result.needed_bytes))
        rows.append([number, layers, *(f"{size / 2**30:.1f}" for size in (*sizes, sum(sizes))), bar])
    headers = [f"{part} {mark}" for part, mark in zip(parts, _MARKS, strict=True)]
    print_table(["stage", "layers", *headers, "GiB", ""], rows, right=[*headers, "GiB"])
    print_line()
    shares = zip(result.time.items(), _MARKS, strict=False)
    print_line(
        f"{_bar(list(result.time.values()), result.step_seconds)}  "
        + ", ".join(f"{name} {mark} {seconds:.3g} s" for (name, seconds), mark in shares)
    )
    print_line(
        f"{result.step_seconds:.3g} s a step, {result.tokens_per_second:,.0f} tokens a second, MFU {result.mfu:.1%}"
    )
    verdict = "fits" if result.fits else "does not fit"
    print_line(
        f"{verdict}: peak {byte_size(result.peak_bytes)}, "
        f"{byte_size(result.needed_bytes)} with overhead, of {byte_size(capacity)}"
    )


def print_caveats(
    uncosted: Mapping[str, str], defaulted: Mapping[str, Any], notes: Sequence[str], *, err: bool = False
) -> None:
    for name, reason in uncosted.items():
        print_line(f"not costed, so left out of these figures: {name}, as {reason}", err=err)
    for note in notes:
        print_line(f"note: {note}", err=err)
    if defaulted:
        print_line("defaulted: " + ", ".join(f"{key}={value}" for key, value in defaulted.items()), err=err)


def print_row_caveats(rows: Sequence[Row], *, err: bool = False) -> None:
    """Defaults show up a misspelt column. A row with faults is kept, as some runtime may have run it."""
    for row in rows:
        if problems := run_problems(row.model, row.run):
            print_line(f"note: row {row.id} may not be possible: {'; '.join(problems)}", err=err)
    counts = Counter(key for row in rows for key in row.defaulted)
    print_line("defaulted, with the number of rows: " + ", ".join(f"{key} {n}" for key, n in counts.items()), err=err)


def _bar(sizes: list[Any], whole: float) -> str:
    ends = [round(_BAR_WIDTH * sum(sizes[: at + 1]) / whole) for at in range(len(sizes))]
    return "".join(mark * (end - start) for mark, start, end in zip(_MARKS, [0, *ends], ends, strict=False))
