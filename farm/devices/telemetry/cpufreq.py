"""Clock and governor of each group of cores, named after its first core."""

from __future__ import annotations

from farm.core.lab.device import Device
from farm.core.lab.telemetry import Telemetry
from farm.devices.telemetry.files import Files, positive

SCRIPT = """
for policy in sys/devices/system/cpu/cpufreq/policy*; do
    first "$policy/scaling_min_freq" "$policy/scaling_max_freq"
    first "$policy/scaling_cur_freq" "$policy/scaling_governor"
    [ "$line" = powersave ] && first "$policy/energy_performance_preference"
done
"""


def read(files: Files, device: Device) -> Telemetry:
    hertz, governors, fixed = {}, {}, {}
    # The second form is a link to the first, and all that a copy made by hand may have.
    for folder in files.find(r"sys/devices/system/cpu/(cpufreq/policy\d+|cpu\d+/cpufreq)(?=/)"):
        name = "cpu" + "".join(filter(str.isdigit, folder))
        if kilohertz := positive(files.number(f"{folder}/scaling_cur_freq")):
            hertz[name] = kilohertz * 1000
        lowest = files.number(f"{folder}/scaling_min_freq")
        fixed[name] = lowest is not None and lowest == files.number(f"{folder}/scaling_max_freq")
        if governor := files.text(f"{folder}/scaling_governor"):
            # Where the processor picks its own clock, "powersave" still boosts, as this preference says.
            preference = files.text(f"{folder}/energy_performance_preference")
            governors[name] = (
                f"{governor} ({preference})" if preference and governor == "powersave" else governor
            )
    return Telemetry(frequency_hertz=hertz, governors=governors, fixed_clocks=tuple(filter(fixed.get, fixed)))
