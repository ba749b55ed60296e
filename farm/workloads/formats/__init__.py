"""The formats of model files. Each has a module here, and a line in `farm.registry`."""
