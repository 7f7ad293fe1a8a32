"""The state that a job's supervisors share, and its rules. Whichever sees the need makes a change, atomically."""

import time
from collections.abc import Collection
from typing import Literal

import msgspec

from hyperpar.restart.assignment import ActiveWorldSizeDivisibleBy
from hyperpar.restart.causes import Cause, first_cause
from hyperpar.restart.policy import RestartAbort
from hyperpar.restart.state import FrozenState, Restart
from hyperpar.restart.supervisor.options import Options


class Node(msgspec.Struct, frozen=True):
    id: str
    address: str
    ports: tuple[int, int]
    workers: int


class Job(msgspec.Struct):
    version: int = 0
    generation: int = 0
    phase: Literal["forming", "running", "draining", "done", "failed"] = "forming"
    """While it is draining, the workers have been asked to save and stop, so that the world can grow."""
    members: list[Node] = []
    waiting: dict[str, Node] = {}
    finished: list[str] = []
    history: list[Restart] = []
    cause: Cause | None = None
    verdict: str = ""
    since: float = 0.0

    @property
    def world_size(self) -> int:
        return sum(member.workers for member in self.members)

    @property
    def is_over(self) -> bool:
        return self.phase in ("done", "failed")

    def has_member(self, node: str) -> bool:
        return any(member.id == node for member in self.members)

    def report(self, generation: int, cause: Cause) -> None:
        """Every node reports what it saw, and the restart is counted once."""
        if generation != self.generation or self.is_over:
            return
        if self.phase == "forming" and self.cause is not None:
            # What befell a node, or the whole job, explains whatever its ranks saw.
            causes = (self.cause, cause)
            cause = first_cause([own for own in causes if own.rank is None] or causes)
            self.history[-1] = self.history[-1]._replace(is_preemption=cause.is_preemption)
        else:
            cause = Cause(cause.time, "the world is growing", is_preemption=True) if self.phase == "draining" else cause
            self.history.append(Restart(time.time(), cause.is_preemption, time.time() - self.since))
            self.phase, self.since = "forming", time.time()
        self.cause = cause

    def finish(self, generation: int, node: str) -> None:
        if generation == self.generation and self.phase in ("running", "draining") and node not in self.finished:
            self.finished.append(node)
            if all(member.id in self.finished for member in self.members):
                self.phase = "done"

    def lose(self, nodes: Collection[str]) -> None:
        for node in nodes:
            self.waiting.pop(node, None)
            is_known = self.phase == "forming" and self.cause is not None and self.cause.is_preemption
            if self.has_member(node) and node not in self.finished and not is_known:
                self.report(self.generation, Cause(time.time(), f"node {node} was lost", is_preemption=True))

    def advance(self, options: Options, alive: Collection[str], may_start_short: bool) -> None:
        """`may_start_short` says that a first start has waited long enough for more nodes."""
        if self.phase == "running" and self.waiting:
            others = [node for node in self.waiting.values() if not self.has_member(node.id)]
            if others and sum(node.workers for node in _chosen([*self.members, *others], options)) > self.world_size:
                self.phase = "draining"
        if self.phase != "forming" or any(node not in self.waiting for node in alive):
            return
        if self.cause is not None and self.cause.is_final:
            self.phase, self.verdict = "failed", "the script's own restart policy gave up"
            return
        places = {member.id: at for at, member in enumerate(self.members)}
        nodes = sorted(self.waiting.values(), key=lambda node: places.get(node.id, len(places)))
        members = _chosen(nodes, options)
        size = max(1, sum(node.workers for node in members))
        state = FrozenState(0, size, iteration=len(self.history), history=tuple(self.history))
        try:
            options.controller.check(state)
        except RestartAbort as abort:
            self.phase, self.verdict = (
                "failed",
                str(abort)
                .replace("max_failures=", "--max-restarts ")
                .replace("max_preemptions=", "--max-preemptions "),
            )
            return
        is_enough = len(nodes) >= options.nodes[1] or (
            len(nodes) >= options.nodes[0] and (self.history or may_start_short)
        )
        if (
            members
            and is_enough
            and (not (delay := options.controller.delay(state)) or time.time() >= self.since + delay)
        ):
            self.phase, self.generation, self.since = "running", self.generation + 1, time.time()
            self.members, self.finished = members, []
            for member in members:
                del self.waiting[member.id]


def _chosen(nodes: list[Node], options: Options) -> list[Node]:
    """The first nodes, with as many of their workers as keep the world divisible. The rest are spares."""
    nodes = nodes[: options.nodes[1]]
    total = sum(node.workers for node in nodes)
    left = ActiveWorldSizeDivisibleBy(options.divisor)(FrozenState(0, total)).active_world_size if total else 0
    chosen = []
    for node in nodes:
        if left:
            chosen.append(msgspec.structs.replace(node, workers=min(left, node.workers)))
            left -= chosen[-1].workers
    return chosen
