"""Inventory and suite files, read into the core's values. Every error names its file and line."""

from farm.config.addresses import parse_ssh
from farm.config.editing import append_device, preview_device, remove_devices
from farm.config.inventory import inventory_file, load_inventory
from farm.config.schemas import schema
from farm.config.selection import select
from farm.config.suite import load_workloads
from farm.config.targets import parse_target

__all__ = [
    "append_device",
    "inventory_file",
    "load_inventory",
    "load_workloads",
    "parse_ssh",
    "parse_target",
    "preview_device",
    "remove_devices",
    "schema",
    "select",
]
