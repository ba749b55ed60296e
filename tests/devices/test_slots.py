import asyncio

from farm.devices.slots import Slots


def test_a_machine_has_its_own_slots_and_a_stuck_holder_gives_its_up():
    async def scenario():
        slots, inside = Slots(at_once=2, longest_seconds=0.05), []

        async def stay(machine):
            async with slots.taken(machine):
                inside.append(machine)
                await asyncio.Event().wait()

        tasks = [asyncio.create_task(stay(machine)) for machine in "aaab"]
        await asyncio.sleep(0)
        assert inside == ["a", "a", "b"]
        async with asyncio.timeout(60):
            while len(inside) < len(tasks):
                await asyncio.sleep(0.01)

    asyncio.run(scenario())
