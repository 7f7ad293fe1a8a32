"""MindSpore's scheduler process, for launchers that start only ranks. Rank 0 runs this file with its own pid."""

import os
import signal
import sys
import time

_POLL_SECONDS = 0.05


def main(parent: int) -> None:
    # The scheduler blocks in native code, so a thread could not watch the parent. A process can.
    scheduler = os.fork()
    if scheduler == 0:
        from mindspore import communication

        communication.init()  # it serves from here until the interpreter has exited
        return
    while os.waitpid(scheduler, os.WNOHANG) == (0, 0):
        if os.getppid() != parent:
            os.kill(scheduler, signal.SIGKILL)
        time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    del sys.path[0]  # this folder's platform.py would hide the standard library's
    main(int(sys.argv[1]))
