import asyncio
import contextlib
import logging

from farm.core.system.loop import Loop


def test_an_error_that_nobody_waits_for_is_logged(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("farm"), "propagate", True)

    async def work():
        asyncio.get_running_loop().call_soon(lambda: 1 / 0)
        await asyncio.sleep(0)

    with contextlib.closing(Loop()) as loop:
        loop.wait(work())
    assert [r.levelname for r in caplog.records if "ZeroDivisionError" in r.getMessage()] == ["ERROR"]
