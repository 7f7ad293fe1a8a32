"""Loading: match the state to a source of boxes, and only then read."""
