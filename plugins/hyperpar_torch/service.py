"""The store that torchrun's agent would host. Run by `hyperpar run` beside rank 0, and killed with the workers."""

import os
import signal

from hyperpar_torch.rendezvous import serve

if __name__ == "__main__":
    store = serve(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), os.getpid())
    while True:
        signal.pause()
