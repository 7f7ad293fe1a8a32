"""The scheduler that msrun would start. Run by `hyperpar run` beside rank 0, and killed with the workers."""

import os
import signal

if __name__ == "__main__":
    # The ranks may still need the scheduler while they save in answer to the same signal.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.environ["MS_ROLE"] = "MS_SCHED"
    del os.environ["MS_NODE_ID"]
    from mindspore import communication

    # It serves from here until the interpreter has exited.
    communication.init()
