"""The scheduler that msrun would start. Run by `hyperpar run` beside rank 0, and killed with the workers."""

import os
import signal

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the ranks may still need it while they save
    os.environ["MS_ROLE"] = "MS_SCHED"
    del os.environ["MS_NODE_ID"]
    from mindspore import communication

    communication.init()  # it serves from here until the interpreter has exited
