"""The scheduler that msrun would start. Run by `hyperpar run` beside rank 0, and killed with the workers."""

import os

if __name__ == "__main__":
    os.environ["MS_ROLE"] = "MS_SCHED"
    del os.environ["MS_NODE_ID"]
    from mindspore import communication

    # It serves from here until the interpreter has exited.
    communication.init()
