"""The Python API: connecting to a farm, running on it, serving one, and what needs none."""
