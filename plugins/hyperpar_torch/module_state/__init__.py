"""What a `state_dict` does not tell about a module: what it omits, what may grow, and what cannot be loaded."""
