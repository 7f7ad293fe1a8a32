"""Reads environment variables, with errors that name the variable at fault."""

import re
from collections.abc import Mapping

from hyperpar.errors import PlatformError

LOOPBACK = "127.0.0.1"
HOW_TO_RUN_ALONE = "or set RANK=0 and WORLD_SIZE=1 to run alone"

_INTEGER = re.compile("[0-9]{1,18}")
_PORT_COUNT = 65536


class Environment:
    """A process's environment variables, as a launcher reads them.

    An empty variable counts as unset. Where a method takes several names, the first that is set counts.

    Args:
        variables: The values by name, such as `os.environ`.

    Examples:
        >>> environment = Environment({"TASK": " 3 ", "TASKS": "8", "EMPTY": ""})
        >>> environment.find("EMPTY", "TASK")
        'TASK'
        >>> environment.number("TASK", below=8)
        3
    """

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._variables = variables

    def find(self, *names: str) -> str | None:
        """Finds a variable that is set.

        Args:
            *names: The variables to try.

        Returns:
            The name of the first that is set, or `None`.
        """
        for name in names:
            if self._variables.get(name, "").strip():
                return name
        return None

    def text(self, *names: str) -> str | None:
        """Reads a variable as text.

        Args:
            *names: The variables to try.

        Returns:
            The value without surrounding spaces, or `None` if no variable is set.
        """
        name = self.find(*names)
        if name is None:
            return None
        return self._variables[name].strip()

    def number(self, *names: str, low: int = 0, below: int | None = None) -> int | None:
        """Reads a variable as an integer.

        Args:
            *names: The variables to try.
            low: The least value allowed.
            below: One more than the greatest value allowed. By default there is no limit.

        Returns:
            The value, or `None` if no variable is set.

        Raises:
            PlatformError: The value is not an integer in that range.
        """
        text = self.text(*names)
        if text is None:
            return None

        if _INTEGER.fullmatch(text):
            value = int(text)
            is_too_large = below is not None and value >= below
            if value >= low and not is_too_large:
                return value

        expected = f"{low} or more" if below is None else f"from {low} to {below - 1}"
        raise PlatformError(f"{self.find(*names)} must be an integer, {expected}; found {text!r}")

    def require(self, *names: str, because: str, low: int = 0, below: int | None = None) -> int:
        """Reads an integer that the launcher must have set.

        Args:
            *names: The variables to try.
            because: The variable which showed that this launcher is in use. The error names it.
            low: The least value allowed.
            below: One more than the greatest value allowed. By default there is no limit.

        Returns:
            The value.

        Raises:
            PlatformError: No variable is set, or the value is not an integer in that range.
        """
        value = self.number(*names, low=low, below=below)
        if value is None:
            raise PlatformError(f"{because} is set but {' or '.join(names)} is not; set it too, {HOW_TO_RUN_ALONE}")
        return value

    def host(self, name: str = "MASTER_ADDR") -> str | None:
        """Reads a host's name or address.

        Args:
            name: The variable.

        Returns:
            The host, with `localhost` as 127.0.0.1, or `None` if the variable is not set.
        """
        host = self.text(name)
        return LOOPBACK if host == "localhost" else host

    def port(self, name: str = "MASTER_PORT") -> int | None:
        """Reads a port number.

        Args:
            name: The variable.

        Returns:
            The port, or `None` if the variable is not set.

        Raises:
            PlatformError: The value is not an integer from 1 to 65535.
        """
        return self.number(name, low=1, below=_PORT_COUNT)
