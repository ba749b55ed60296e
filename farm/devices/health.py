"""When a failing device is tried again, quarantined, or power-cycled."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
from dataclasses import dataclass, field

from farm.core.errors import Unreachable

POWER_CYCLE_SECONDS = 120.0


@dataclass(frozen=True)
class Policy:
    first_retry_seconds: float = 0.5
    longest_retry_seconds: float = 30.0
    refused_retry_seconds: float = 60.0
    """OpenSSH, from 9.8 on, locks out an address whose logins keep failing."""
    strikes: int = 3
    """Failures of its own, with no good lease between them, that put a device in quarantine."""
    strike_memory_seconds: float = 600.0
    quarantine_seconds: float = 30.0
    outage_seconds: float = 90.0
    """A device with `power_cycle` that stays down this long is quarantined too. A reboot takes less."""
    power_cycle_every_seconds: float = 600.0


@dataclass(frozen=True)
class Recovery:
    quarantined: bool
    power_cycle: bool
    retry_seconds: float


@dataclass
class Health:
    """One device's record. Times are monotonic seconds."""

    policy: Policy
    can_power_cycle: bool = False
    _strikes: list[float] = field(default_factory=list)
    _failures: int = 0
    _down_since: float | None = None
    _cycled_at: float | None = None

    def came_up(self) -> None:
        self._failures = 0
        self._down_since = None
        if len(self._strikes) >= self.policy.strikes:
            self._strikes.clear()

    def served(self) -> None:
        self._strikes.clear()

    def failed(self, now: float, was_up: bool, fault: Unreachable) -> Recovery:
        policy = self.policy
        if was_up:
            self._strikes = [*(t for t in self._strikes if now - t < policy.strike_memory_seconds), now]
        if self._down_since is None:
            self._down_since = now
        # Cutting the power mends no wrong name, key, login or folder, and may hit someone's work.
        is_dead = fault.step in ("connect", "link") and not fault.may_be_up
        is_stuck = fault.step == "runtime" and (was_up or fault.timed_out)
        curable = self.can_power_cycle and (is_dead or is_stuck)
        long_outage = curable and now - self._down_since >= policy.outage_seconds
        quarantined = len(self._strikes) >= policy.strikes or long_outage
        rested = self._cycled_at is None or now - self._cycled_at >= policy.power_cycle_every_seconds
        power_cycle = quarantined and curable and rested
        if power_cycle:
            self._cycled_at = now
        back_off = min(
            policy.first_retry_seconds * 2 ** min(self._failures, 16), policy.longest_retry_seconds
        )
        if fault.step in ("login", "host key"):
            back_off = policy.refused_retry_seconds
        elif quarantined:
            back_off = policy.quarantine_seconds
        self._failures += 1
        return Recovery(quarantined, power_cycle, back_off)


async def power_cycle(command: str) -> str:
    """Run the inventory's command, and say how that went."""
    process = await asyncio.create_subprocess_shell(
        command,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        async with asyncio.timeout(POWER_CYCLE_SECONDS):
            output, _ = await process.communicate()
    except TimeoutError:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        return f"power_cycle did not end within {POWER_CYCLE_SECONDS:g} s"
    if process.returncode:
        return (
            f"power_cycle failed with status {process.returncode}: {output.decode(errors='replace')[-300:]}"
        )
    return "power-cycled"
