"""Reads inventory and suite files into the core's values. Every error names its file and line."""

from farm.config.inventory import load_inventory
from farm.config.selection import select
from farm.config.suite import load_workloads

__all__ = ["load_inventory", "load_workloads", "select"]
