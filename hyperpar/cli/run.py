"""`hyperpar run`: checks the command line, and hands it to a supervisor."""

import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from hyperpar.restart import RetryController
from hyperpar.restart.frameworks import count_accelerators
from hyperpar.restart.supervisor.options import Options, Span
from hyperpar.restart.supervisor.script_imports import framework_of
from hyperpar.restart.supervisor.supervisor import Supervisor

_SECONDS = click.FloatRange(0, 1e9, min_open=True)
_SPAN = re.compile(r"(?P<fewest>\d{1,6})(?::(?P<most>\d{1,6}))?")
_MAX_COUNT = 4096
_WORKER_COUNTS_BY_HARDWARE = ("auto", "cpu", "gpu")

# These options of torchrun are accepted, so that its command lines work unchanged, and have no effect.
_IGNORED_OPTIONS = (
    ("--monitor-interval",),
    ("--start-method",),
    ("--rdzv-backend",),
    ("--rdzv-conf",),
    ("--node-rank",),
    ("--tee", "-t"),
    ("--redirects", "-r"),
    ("--local-ranks-filter",),
    ("--logs-specs",),
    ("--event-log-handler",),
    ("--numa-binding",),
)


def _accept_ignored_options(command: Callable[..., None]) -> Callable[..., None]:
    for spellings in _IGNORED_OPTIONS:
        command = click.option(*spellings, hidden=True, expose_value=False)(command)
    return click.option("--standalone", "--run-path", is_flag=True, hidden=True, expose_value=False)(command)


def _with_hyphens(option: str) -> str:
    """torchrun accepts both `--nproc_per_node` and `--nproc-per-node`."""
    return option.replace("_", "-")


@click.command(context_settings={"allow_interspersed_args": False, "token_normalize_func": _with_hyphens})
@click.option("--platform", help="A backend that hyperpar doctor lists; by default, the one that SCRIPT imports.")
@click.option("--nproc-per-node", "--nproc", "workers", default="1", help="N, MIN:MAX, auto, cpu or gpu.")
@click.option("--nnodes", "nodes", default="1", help="N or MIN:MAX.")
@click.option("--max-restarts", type=click.IntRange(0), default=3, show_default=True, help="After failures.")
@click.option("--max-preemptions", type=click.IntRange(0), default=100, show_default=True)
@click.option("--restart-window", type=_SECONDS, help="Count restarts over only this many seconds.")
@click.option(
    "--backoff",
    type=click.FloatRange(0),
    default=0.5,
    show_default=True,
    help="After a second quick failure.",
)
@click.option("--hang-timeout", type=_SECONDS, help="Seconds between pings; 600 by default, once a rank has pinged.")
@click.option("--grace", type=_SECONDS, default=30, show_default=True, help="Seconds for saving after a notice.")
@click.option("--preload", metavar="MODULE", multiple=True, help="Import this too before forking.")
@click.option("--fork/--no-fork", default=True, help="Fork the workers from a parent that has done the imports.")
@click.option("--log-dir", metavar="DIR", help="By default, a new temporary directory.")
@click.option(
    "--max-log-mib",
    type=float,
    default=100,
    show_default=True,
    help="Each log keeps its newest lines within this size; 0 keeps all.",
)
@click.option(
    "--rendezvous",
    "rendezvous_url",
    metavar="URL",
    envvar="HYPERPAR_RENDEZVOUS",
    help="redis:// or rediss://, for several nodes.",
)
@click.option("--rdzv-id", "job_id", help="The job's name on that server; by default, SCRIPT's.")
@click.option("--rdzv-endpoint", hidden=True, expose_value=False)
@click.option(
    "--rdzv-timeout",
    "rendezvous_timeout",
    type=_SECONDS,
    default=600,
    show_default=True,
    help="Seconds to wait for nodes, or for Redis.",
)
@click.option(
    "--node-timeout",
    type=_SECONDS,
    default=10,
    show_default=True,
    help="Seconds of silence that lose a node.",
)
@click.option(
    "--world-divisible-by",
    "world_divisor",
    type=click.IntRange(1),
    default=1,
    help="Other ranks are spares.",
)
@click.option("--local-addr", "address", help="This node's address, as the others reach it.")
@click.option("--master-addr", hidden=True, expose_value=False)
@click.option("--master-port", "port", type=click.IntRange(1, 65535), help="For the first attempt.")
@click.option("--role", default="default", hidden=True)
@click.option("-m", "--module", "kind", flag_value="module", help="SCRIPT is a module, as for python -m.")
@click.option("--no-python", "kind", flag_value="program", help="SCRIPT is a program.")
@_accept_ignored_options
@click.argument("command", metavar="SCRIPT [ARGUMENTS]...", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    command: tuple[str, ...],
    kind: str | None,
    platform: str | None,
    workers: str,
    nodes: str,
    preload: tuple[str, ...],
    job_id: str | None,
    max_restarts: int,
    max_preemptions: int,
    restart_window: float | None,
    backoff: float,
    **plain_options: Any,
) -> None:
    """Launch a training script, and restart it after crashes, hangs and lost nodes."""
    target = command[0]
    kind = kind or "script"
    _check_target(kind, target)
    if not platform and kind != "program":
        platform = framework_of(kind, target)
    controller = RetryController(
        max_failures=max_restarts,
        max_preemptions=max_preemptions,
        window_seconds=restart_window,
        backoff_seconds=backoff,
    )
    options = Options(
        command=command,
        kind=kind,
        platform=platform,
        workers=_parse_workers(workers, platform),
        nodes=_parse_span(nodes, flags=["--nnodes"]),
        preload=_split_at_commas(preload),
        job_id=job_id or _default_job_id(target),
        controller=controller,
        **plain_options,
    )
    _check_sizes(options)
    raise SystemExit(Supervisor(options).run())


def _parse_workers(text: str, platform: str | None) -> Span:
    if text in _WORKER_COUNTS_BY_HARDWARE:
        text = str(_count_hardware(text, platform))
    return _parse_span(text, flags=["--nproc-per-node", "--nproc"])


def _count_hardware(choice: str, platform: str | None) -> int:
    cores = len(os.sched_getaffinity(0))
    if choice == "cpu":
        return cores
    accelerators = count_accelerators(platform)
    if choice == "gpu":
        return accelerators
    return accelerators or cores


def _parse_span(text: str, flags: list[str]) -> Span:
    match = _SPAN.fullmatch(text)
    if match is not None:
        fewest = int(match["fewest"])
        most = int(match["most"] or fewest)
        if 1 <= fewest <= most <= _MAX_COUNT:
            return Span(fewest, most)
    raise click.BadParameter(f"expected N or MIN:MAX, from 1 to {_MAX_COUNT}; found {text!r}", param_hint=flags)


def _split_at_commas(values: tuple[str, ...]) -> tuple[str, ...]:
    names: list[str] = []
    for value in values:
        names.extend(value.split(","))
    return tuple(names)


def _default_job_id(target: str) -> str:
    """Slurm's job id keeps two submissions of one script apart."""
    return Path(target).name + os.environ.get("SLURM_JOB_ID", "")


def _check_target(kind: str, target: str) -> None:
    is_missing_script = kind == "script" and not os.path.isfile(target)
    is_missing_program = kind == "program" and not shutil.which(target)
    if is_missing_script or is_missing_program:
        raise click.UsageError(f"there is no {kind} at {target}")


def _check_sizes(options: Options) -> None:
    if options.max_log_mib != 0 and not 0.001 <= options.max_log_mib <= 1e9:
        message = f"expected 0 for no limit, or from 0.001 to 1e9; found {options.max_log_mib:g}"
        raise click.BadParameter(message, param_hint=["--max-log-mib"])
    if options.nodes.most > 1 and not options.rendezvous_url:
        raise click.UsageError("several nodes meet through Redis or Valkey; pass --rendezvous redis://HOST:PORT")
    if options.world_divisor > options.workers.most * options.nodes.most:
        raise click.UsageError("--world-divisible-by is larger than --nproc-per-node x --nnodes")
