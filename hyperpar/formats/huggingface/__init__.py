"""A Hugging Face model: one file of weights, or several and an index."""
