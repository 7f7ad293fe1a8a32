"""Saving: the ranks describe what they hold, agree on a plan, write their files, and rank 0 commits."""
