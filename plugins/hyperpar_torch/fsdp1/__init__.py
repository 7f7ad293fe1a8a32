"""`FullyShardedDataParallel`, which joins the parameters of each wrapped module into one flat tensor and cuts that."""
