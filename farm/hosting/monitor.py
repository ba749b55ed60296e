"""Keeps one device connected and healthy, and lets one lease at a time use it."""

from __future__ import annotations

import asyncio
import contextlib
import random
import secrets
import time
from collections.abc import Callable

from farm.core.errors import FarmError, InputError, Unreachable
from farm.core.lab.channel import Ending, Endpoint
from farm.core.lab.device import Device, RpcServer, TrackerKey
from farm.core.lab.platform import Facts
from farm.core.lab.status import DeviceState, DeviceStatus
from farm.core.lab.telemetry import Telemetry
from farm.devices.health import Health, Policy, power_cycle
from farm.devices.install import file_name
from farm.devices.managed import ManagedDevice
from farm.hosting.lease import Lease
from farm.leasing import rpc
from farm.leasing.foreign import BUSY_SECONDS, ForeignDevice
from farm.leasing.wire import ProtocolError

CHECK_SECONDS = 15.0
ANOTHER_CLIENT = "another client of its RPC server"
KEEPALIVES_PER_CHECK = 10
"""In a large farm, whose checks are rare, keep-alives would be most of the idle work."""
RESERVED_SECONDS = 5.0
"""How long a device waits for its holder's next claim."""


def endpoint_of(device: Device, owner: str) -> Endpoint:
    if isinstance(device.address, RpcServer | TrackerKey):
        return ForeignDevice(device.address)
    return ManagedDevice(device, owner)


async def check(endpoint: Endpoint) -> bool:
    """Make a real RPC call. False if the device is in use, and was left alone."""
    channel = await endpoint.spare()
    if channel is None:
        return False
    try:
        async with asyncio.timeout(CHECK_SECONDS):
            await channel.serve(CHECK_SECONDS)
            await rpc.check(channel)
    except TimeoutError:
        raise Unreachable(
            "runtime", f"no answer to an RPC call within {CHECK_SECONDS:g} s", timed_out=True
        ) from None
    except ProtocolError as error:
        raise Unreachable(
            "runtime", f"an RPC call failed: {(await channel.close()).detail or error}"
        ) from None
    finally:
        await channel.close()
    return True


class Monitor:
    def __init__(
        self, device: Device, policy: Policy, changed: Callable[[Monitor], None], log: Callable[[str], None]
    ) -> None:
        self.device = device
        self.check_every_seconds = 10.0
        self.ticket: str | None = None
        """What the tracker may hand out."""
        self.lease: Lease | None = None
        self.telemetry: Telemetry | None = None
        self.trying = True
        """Whether an attempt to connect is under way, or about to be."""
        self.misconfigured = False
        self.fault: Unreachable | None = None
        """Why it is down."""
        self._holder: str | None = None
        self._lapse: asyncio.TimerHandle | None = None
        self._health = Health(policy)
        self._changed = changed
        self._log = log
        self._owner = secrets.token_hex(8)
        self._endpoint: Endpoint | None = None
        """Set while the device is up."""
        self._facts: Facts | None = None
        self._trouble = (DeviceState.STARTING, "connecting")
        self._drained: str | None = None
        """Why."""
        self._foreign_client_since: float | None = None
        self._retiring = False
        self._busy_seconds = 0.0
        self._logged = (DeviceState.STARTING, "connecting")
        self._woken = asyncio.Event()
        self._failed: asyncio.Future[Unreachable] = asyncio.Future()
        self._task = asyncio.create_task(self._keep())

    def status(self) -> DeviceStatus:
        state, reason = self._state()
        lease = self.lease
        return DeviceStatus.of(
            self.device,
            state,
            reason or None,
            up=self._endpoint is not None,
            holder=lease.user if lease else ANOTHER_CLIENT if state is DeviceState.BUSY else None,
            facts=self._facts,
            telemetry=self.telemetry,
            busy_seconds=self._busy_seconds + (time.monotonic() - lease.since if lease else 0.0),
            held_since=lease.began_at if lease else None,
            held_until=lease.ends_at if lease else None,
            draining=bool(lease and self._drained),
        )

    def refusal(self) -> str | None:
        """Why there is no use in waiting for it."""
        state, reason = (
            (DeviceState.DRAINED, f"{self._drained}; see `farm undrain`") if self._drained else self._state()
        )
        hopeless = state in (DeviceState.DOWN, DeviceState.QUARANTINED, DeviceState.DRAINED)
        return f"{state} ({reason})" if hopeless else None

    def update(self, device: Device, drained: str | None) -> None:
        """Take on changes that need no new connection."""
        if (device, drained) != (self.device, self._drained):
            self.device, self._drained = device, drained
            self._settle()

    def wake(self) -> None:
        """Cut the back-off short, for someone is waiting."""
        if self._endpoint is None and self._trouble[0] is DeviceState.DOWN and not self.trying:
            self.trying = True
            self._woken.set()

    def grant(self, ticket: str, user: str) -> Lease | None:
        """The lease of this ticket. The tracker's word and its client may arrive in either order."""
        if self._endpoint and self.ticket and secrets.compare_digest(ticket.encode(), self.ticket.encode()):
            self._begin_lease(self._endpoint, ticket, user)
        if self.lease and secrets.compare_digest(ticket.encode(), self.lease.ticket.encode()):
            self.lease.user = user or self.lease.user
            return self.lease
        return None

    def reserve(self, holder: str) -> None:
        """After the present lease the device is offered to nobody, until `release`."""
        if self.lease:
            self._holder = holder

    def release(self, holder: str | None) -> None:
        if holder and holder == self._holder:
            self._end_reservation()
            self._settle()

    async def lease_again(self, holder: str, user: str) -> Lease | None:
        """Without the tracker, if the device is still reserved for this holder and in service."""
        if self._holder == holder and self.lease:
            await asyncio.shield(self.lease.ended)
        if self._holder != holder or self.lease or not self._endpoint or self._drained or self._retiring:
            return None
        return self._begin_lease(self._endpoint, _new_ticket(self.device), user)

    @property
    def is_drained(self) -> bool:
        return self._drained is not None

    async def lease_while_drained(self, user: str) -> Lease:
        """For checks and upkeep. The tracker does not offer such a device."""
        while self.lease:
            await asyncio.shield(self.lease.ended)
        if self._endpoint is None:
            raise self.fault or Unreachable("connect", "it is not connected yet")
        return self._begin_lease(self._endpoint, _new_ticket(self.device), user)

    def renew_ticket(self) -> None:
        self.ticket = None
        self._settle()

    async def poll(self, opening: bool = False) -> Telemetry | None:
        with contextlib.suppress(Unreachable):
            if self._endpoint:
                self.telemetry = await self._endpoint.poll(opening)
                return self.telemetry
        return None

    async def retire(self, patient: bool) -> None:
        self._retiring = True
        self._settle()
        if lease := self.lease:
            if not patient:
                lease.end(Ending("cancelled", "the farm is stopping"))
            await asyncio.shield(lease.ended)
        self._task.cancel()
        await asyncio.wait([self._task])

    def _state(self) -> tuple[DeviceState, str]:
        if self._endpoint and self.lease:
            return DeviceState.BUSY, f"drains after this lease: {self._drained}" if self._drained else ""
        if self._drained:
            return DeviceState.DRAINED, self._drained
        if self._endpoint and self._foreign_client_since:
            return DeviceState.BUSY, ""
        return (DeviceState.IDLE, "") if self._endpoint else self._trouble

    def _settle(self) -> None:
        state, reason = self._state()
        free = self._endpoint and not (self.lease or self._drained or self._holder or self._retiring)
        if self._endpoint and not (self.lease or self._holder):
            self._endpoint.rest(self.check_every_seconds / KEEPALIVES_PER_CHECK)
        self.ticket = (self.ticket or _new_ticket(self.device)) if free else None
        if state is not DeviceState.BUSY and (state, reason) != self._logged:
            why = reason or ("undrained" if self._logged[0] is DeviceState.DRAINED else "its check passed")
            self._log(f"{self.device.name}: {self._logged[0]} -> {state}: {why}")
            self._logged = (state, reason)
        self._changed(self)

    def _begin_lease(self, endpoint: Endpoint, ticket: str, user: str) -> Lease:
        if self._lapse:
            self._lapse.cancel()
        lease = self.lease = Lease(endpoint, ticket, user)
        lease.ended.add_done_callback(self._lease_ended)
        self._settle()
        return lease

    def _end_reservation(self) -> None:
        self._holder = None
        if self._lapse:
            self._lapse.cancel()
        if self._endpoint:
            self._endpoint.release()

    def _lease_ended(self, ended: asyncio.Future[Ending]) -> None:
        assert self.lease
        self._busy_seconds += time.monotonic() - self.lease.since
        self.lease = None
        if self._holder:
            self._lapse = asyncio.get_running_loop().call_later(RESERVED_SECONDS, self.release, self._holder)
        else:
            self._end_reservation()
        if (fault := ended.result().fault) is None:
            self._health.served()
            self._foreign_client_since = None
        elif not self._failed.done():
            self._failed.set_result(fault)
            self._go_down(DeviceState.DOWN, fault)
        self._settle()

    def _go_down(self, state: DeviceState, fault: Unreachable) -> None:
        self._end_reservation()
        self._endpoint = self.telemetry = None
        self.fault, self._trouble = fault, (state, str(fault))

    async def _keep(self) -> None:
        while True:
            was_up, fault = await self._connect_and_watch()
            # A drained device may be down because someone is working on it.
            self._health.can_power_cycle = self.device.power_cycle is not None and not self._drained
            recovery = self._health.failed(time.monotonic(), was_up, fault)
            self._go_down(DeviceState.QUARANTINED if recovery.quarantined else DeviceState.DOWN, fault)
            self.trying = False
            self._woken.clear()
            self._settle()
            if lease := self.lease:
                lease.end(Ending.lost(fault))
                await asyncio.shield(lease.ended)
            if recovery.power_cycle and self.device.power_cycle:
                self._log(f"{self.device.name}: {await power_cycle(self.device.power_cycle)}")
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), recovery.retry_seconds)
            self.trying = True

    async def _connect_and_watch(self) -> tuple[bool, Unreachable]:
        """Returns once it fails: whether it had come up, and why."""
        was_up = self.misconfigured = False
        try:
            async with contextlib.AsyncExitStack() as stack:
                endpoint = endpoint_of(self.device, self._owner)
                stack.push_async_callback(endpoint.close)
                self._facts = await endpoint.connect()
                if await self._answers(endpoint):
                    self.telemetry = await endpoint.poll()
                was_up, self.trying, self._endpoint, self._failed = True, False, endpoint, asyncio.Future()
                self._health.came_up()
                self._settle()
                watches = [asyncio.create_task(endpoint.lost()), asyncio.create_task(self._check(endpoint))]
                for watch in (*watches, self._failed):
                    stack.callback(watch.cancel)
                await asyncio.wait([*watches, self._failed], return_when=asyncio.FIRST_COMPLETED)
                return True, next(watch.result() for watch in (*watches, self._failed) if watch.done())
        except InputError as error:
            self.misconfigured = True
            return was_up, Unreachable("probe", str(error))
        except Unreachable as error:
            return was_up, error
        except FarmError as error:
            return was_up, Unreachable("runtime", str(error))
        except Exception as error:
            # A device that answers nonsense must not end the task that would bring it back.
            return was_up, Unreachable("probe", f"unexpected {error!r}")

    async def _answers(self, endpoint: Endpoint) -> bool:
        """Someone else's server that has another client is busy. Only in the long run can it be hung."""
        try:
            answered, since = await check(endpoint), None
        except Unreachable as error:
            answered, since = False, self._foreign_client_since or time.monotonic()
            if error.step != "busy" or time.monotonic() - since > BUSY_SECONDS:
                raise
        if since != self._foreign_client_since:
            self._foreign_client_since = since
            self._settle()
        return answered

    async def _check(self, endpoint: Endpoint) -> Unreachable:
        while True:
            await asyncio.sleep(self.check_every_seconds * random.uniform(0.7, 1.3))
            if not (self.lease or self._holder) and await self._answers(endpoint) and not self.lease:
                await self.poll()


def _new_ticket(device: Device) -> str:
    """Return a one-time key whose end tells the client of a pool which device it got."""
    return f"farm:{secrets.token_hex(16)}{file_name(device)}"
