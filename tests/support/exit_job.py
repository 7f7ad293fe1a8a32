"""Saves from an exit handler that is registered before anything else. Usage: exit_job.py PLATFORM DIRECTORY."""

import atexit
import sys


def save():
    hp.save_async(sys.argv[2], {"rank": hp.PerRank(rank)}, overwrite=True)


if __name__ == "__main__":
    atexit.register(save)
    import hyperpar as hp

    rank = hp.init(sys.argv[1], timeout=120).get_rank()
