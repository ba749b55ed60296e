"""A device's sensors. To add a source, write its file and list it in sources.py."""

from farm.devices.telemetry.conditions import too_hot
from farm.devices.telemetry.nvidia_smi import warnings
from farm.devices.telemetry.sources import OPENING_SCRIPT, SCRIPT, read

__all__ = ["OPENING_SCRIPT", "SCRIPT", "read", "too_hot", "warnings"]
