"""A conformance suite for any backend, and a way to run it on several processes."""

from hyperpar.testing.processes import run_ranks

__all__ = ["run_ranks"]
