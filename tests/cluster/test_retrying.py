import asyncio

import pytest

from farm.cluster import retrying
from farm.core.errors import FarmError, FarmStopped, WorkerLost


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(retrying, "PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr(retrying, "PAUSE_SECONDS", 0.001)


def outlast(attempt, check=lambda: None):
    return asyncio.run(asyncio.wait_for(retrying.outlasting(attempt, FarmError, check), 30))


@pytest.mark.parametrize("seconds", [0, 0.08], ids=["at once", "after longer than the patience"])
def test_an_actor_that_always_dies_is_given_up_on(seconds):
    async def attempt():
        await asyncio.sleep(seconds)
        raise WorkerLost("it died")

    with pytest.raises(FarmError, match="it died"):
        outlast(attempt)


def test_a_call_that_never_returns_ends_with_its_farm():
    def check():
        raise FarmStopped

    with pytest.raises(FarmStopped):
        outlast(asyncio.Event().wait, check)
