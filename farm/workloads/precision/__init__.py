"""Models that round coarsely: making them from float ones, and judging what they compute."""
