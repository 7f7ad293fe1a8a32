"""Keeps a rank, and the processes that help it, alive from a notice of pre-emption until it has saved.

A notice is a signal that says that the job is about to be stopped. A helper is a process that a rank has started
through `multiprocessing`, such as a data loader's worker. `hyperpar.runs.notices` decides what a rank does about a
notice, and this package deals with the operating system.
"""
