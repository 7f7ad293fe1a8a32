"""The verbs on one checkpoint: save, load, read and convert. The public names are exported from `hyperpar`."""
