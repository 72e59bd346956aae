"""Value types that describe a sensor and its frames: CFA pattern, levels, noise model and dump format."""
