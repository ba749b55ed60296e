"""Intel's and AMD's energy counters. Most kernels let only root read them."""

from __future__ import annotations

from farm.core.lab.device import Backend, Device
from farm.core.lab.telemetry import Telemetry
from farm.devices.telemetry.files import Files, positive, unique

SCRIPT = """
for domain in sys/class/powercap/intel-rapl:*; do
    first "$domain/energy_uj"
    [ -n "$line" ] && first "$domain/name" "$domain/max_energy_range_uj"
done
"""


def read(files: Files, device: Device) -> Telemetry:
    if device.backend is not Backend.CPU:  # They do not count a GPU's energy.
        return Telemetry()
    joules: dict[str, float] = {}
    wraps = {}
    for domain in files.find(r"sys/class/powercap/intel-rapl(:\d+)+(?=/)"):
        name = files.text(f"{domain}/name")
        # `core` and `uncore` lie within their package, and `psys` covers everything.
        if not name.startswith(("package", "dram")):
            continue
        # A virtual machine's counter stays at zero.
        if energy := positive(files.number(f"{domain}/energy_uj", 1e6)):
            name = unique(name, joules)
            joules[name] = energy
            if wrap := positive(files.number(f"{domain}/max_energy_range_uj", 1e6)):
                wraps[name] = wrap
    return Telemetry(energy_joules=joules, energy_wrap_joules=wraps)
