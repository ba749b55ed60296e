"""From a device's files to the CPU target to compile for and the cores to run on."""

from farm.devices.cpu.facts import SCRIPT, architecture, identify

__all__ = ["SCRIPT", "architecture", "identify"]
