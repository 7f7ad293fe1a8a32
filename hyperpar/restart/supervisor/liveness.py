"""Which nodes are alive, judged by one supervisor's own clock."""

import time
from collections.abc import Iterable, Mapping


class Liveness:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._seen: dict[str, tuple[int | None, float]] = {}
        self._looked = time.monotonic()

    def lost(self, beats: Mapping[str, int], expected: Iterable[str]) -> set[str]:
        """The nodes whose count has stood still for too long. Time in which this one could not look does not count."""
        now = time.monotonic()
        if now - self._looked > self._timeout / 2:
            self._seen.clear()
        self._looked = now
        counts = {node: beats.get(node) for node in (*beats, *expected)}
        self._seen = {
            node: self._seen[node] if node in self._seen and self._seen[node][0] == count else (count, now)
            for node, count in counts.items()
        }
        return {node for node, (_, since) in self._seen.items() if now - since > self._timeout}

    def start_afresh(self) -> None:
        self._seen.clear()
