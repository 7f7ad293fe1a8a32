"""Matches a state's leaves to stored ones, and plans who writes and who reads which boxes. It does no I/O."""
