"""What is worked out from stored samples: figures, comparisons, rankings and the gate."""
