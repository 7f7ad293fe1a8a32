"""Tells the fault that ended an attempt from the ones that followed it."""

import re
import time
import traceback
from collections.abc import Iterable

import msgspec

from hyperpar.restart.policy import RestartAbort

_SYMPTOMS = re.compile(
    r"another rank has died|Connection (closed|reset)|Broken pipe|Dist(Network|Store|Backend)Error|\[.*gloo.*\]"
    r"|\bGloo\b|NCCL.*(remote|abort|timeout)|[Cc]oordination service|^hyperpar\.errors\.\w+: on ranks? \d"
)
_MAX_DETAIL_CHARS = 20_000


class Cause(msgspec.Struct, frozen=True):
    time: float
    summary: str
    rank: int | None = None
    detail: str = ""
    """A traceback, or the stacks of a hang."""
    is_preemption: bool = False
    is_symptom: bool = False
    """Whether it looks like what a rank sees when another has failed."""
    is_final: bool = False
    """Whether the script's own policy has given up."""

    def __str__(self) -> str:
        return self.summary if self.rank is None else f"rank {self.rank} {self.summary}"


def cause_of(error: BaseException, rank: int | None) -> Cause:
    text = "".join(traceback.format_exception_only(error)).strip()
    detail = "".join(traceback.format_exception(error))[-_MAX_DETAIL_CHARS:]
    summary, detail = (part.encode(errors="backslashreplace").decode() for part in (text.splitlines()[0][:300], detail))
    is_final = isinstance(error, RestartAbort)
    is_symptom = not is_final and bool(_SYMPTOMS.search(text))
    return Cause(time.time(), f"raised {summary}", rank, detail, is_symptom=is_symptom, is_final=is_final)


def first_cause(causes: Iterable[Cause]) -> Cause:
    return min(causes, key=lambda cause: (cause.is_symptom, cause.time))
