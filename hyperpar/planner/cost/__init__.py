"""The cost formulas. Each works on many runs at once, as columns of NumPy arrays."""
