"""Training, storing and opening models: `Run`, `Detector`, `Study` and `Grid`."""
