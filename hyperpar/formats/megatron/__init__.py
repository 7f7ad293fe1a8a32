"""Megatron's and MindSpeed's iterations: `torch_dist`, and the older folders `mp_rank_NN`."""
