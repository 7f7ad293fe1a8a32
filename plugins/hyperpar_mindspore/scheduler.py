"""MindSpore's scheduler process, for launchers that start only ranks. Rank 0 runs this file with its own pid."""

import os
import signal
import sys
import time

_POLL_SECONDS = 0.05


def main(parent: int) -> None:
    """Runs the scheduler in a child process, and kills that if the process `parent` ends first.

    The scheduler blocks in native code, so a thread beside it could not watch the parent.
    """
    scheduler = os.fork()
    if scheduler == 0:
        from mindspore import communication

        # It serves from here until the interpreter has exited.
        communication.init()
        return
    while os.waitpid(scheduler, os.WNOHANG) == (0, 0):
        if os.getppid() != parent:
            os.kill(scheduler, signal.SIGKILL)
        time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    # This folder's platform.py would hide the standard library's.
    del sys.path[0]
    main(int(sys.argv[1]))
