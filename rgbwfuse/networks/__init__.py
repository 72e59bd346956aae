"""The networks: one architecture per file, shared layers, the registry and checkpoints."""
