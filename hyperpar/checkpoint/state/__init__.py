"""A training state as named leaves, and back."""
