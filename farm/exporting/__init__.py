"""Folders that hold an artifact with all that it needs to run without the farm."""
