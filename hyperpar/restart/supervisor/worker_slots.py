"""A node's places for workers. Each goes with one device, and is given up if its worker keeps failing."""

from hyperpar.restart.supervisor.options import Options


class WorkerSlots:
    """The worker slots that this node still uses.

    Attributes:
        usable: Their numbers, in the order of the local ranks that take them.
    """

    def __init__(self, options: Options) -> None:
        self.usable = list(range(options.workers.most))
        self._last_blamed: int | None = None
        # With fewer slots than this, even the most nodes could not make a world that is divisible.
        needed_for_divisor = options.world_divisor / options.nodes.most
        self._fewest = max(options.workers.fewest, needed_for_divisor)

    def note_failure(self, blamed: int | None) -> bool:
        """Gives up a slot that is blamed for two failures in a row, if the node can do without it.

        Args:
            blamed: The slot whose worker caused the failure, or None if no worker here is known to have.

        Returns:
            Whether that slot has been given up.
        """
        is_repeated = blamed == self._last_blamed
        self._last_blamed = blamed
        can_spare_one = len(self.usable) - 1 >= self._fewest
        if blamed is None or not is_repeated or not can_spare_one:
            return False
        self.usable.remove(blamed)
        return True
