"""Turns a workload's `samples` into `Data`, one sample at a time."""
