"""Other tools' checkpoints, as sources and sinks. A plugin adds a format with the names in `hyperpar.formats.api`."""
