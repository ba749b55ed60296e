"""The values that describe what a run does, and what it finds."""
