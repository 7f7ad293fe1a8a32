"""A conformance suite for any backend, and a way to run it on several processes."""

from hyperpar.testing.processes import run_ranks
from hyperpar.testing.suite import check_platform

__all__ = ["check_platform", "run_ranks"]
