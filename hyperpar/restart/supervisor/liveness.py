"""Which nodes are alive, judged by one supervisor's own clock, so that the nodes' clocks need not agree."""

import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple


class _Sighting(NamedTuple):
    beats: int | None
    unchanged_since: float


class Liveness:
    """Follows the nodes' counts of heartbeats.

    Args:
        timeout: Seconds for which a node's count may stand still.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._sightings: dict[str, _Sighting] = {}
        self._looked_at = time.monotonic()

    def find_lost(self, beats: Mapping[str, int], expected: Iterable[str]) -> set[str]:
        """Takes note of the latest counts.

        Args:
            beats: The count of each node that has one.
            expected: The nodes that ought to have one.

        Returns:
            The nodes whose count has stood still, or has been missing, for too long.
        """
        now = time.monotonic()
        # If this supervisor was frozen or cut off, the others may have been too, so that time does not count.
        if now - self._looked_at > self._timeout / 2:
            self.start_afresh()
        self._looked_at = now

        sightings = {}
        for node_id in (*beats, *expected):
            sighting = self._sightings.get(node_id)
            if sighting is None or sighting.beats != beats.get(node_id):
                sighting = _Sighting(beats.get(node_id), now)
            sightings[node_id] = sighting
        self._sightings = sightings
        return {node_id for node_id, sighting in sightings.items() if now - sighting.unchanged_since > self._timeout}

    def start_afresh(self) -> None:
        """Gives every node the whole timeout again."""
        self._sightings.clear()
