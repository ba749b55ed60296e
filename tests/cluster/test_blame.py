"""Whether a failed session is put down to a lack of memory."""

from unittest import mock

import pytest

from farm.cluster.actor_calls import _blame
from farm.core.errors import Crashed, OutOfMemory
from farm.devices.agent import parse_ending
from farm.measure.perform import _translated

SERVED, ABORTED = "farm-agent ended exit 0\n", "farm-agent ended signal 6\n"


@pytest.mark.parametrize(
    ("raised", "stderr", "blamed"),
    [
        ("in any words", f"farm-agent lacks memory\n{SERVED}", OutOfMemory),
        ("std::bad_alloc", SERVED, OutOfMemory),
        ("CUDA: out of memory", SERVED, OutOfMemory),
        (
            "closed",
            f"terminate called after throwing an instance of 'std::bad_alloc'\n{ABORTED}",
            OutOfMemory,
        ),
        ("an index is out of memory's bounds", SERVED, Crashed),
        ("closed", f"my kernel never runs out of memory\n{ABORTED}", Crashed),
    ],
)
def test_only_the_agent_and_the_systems_libraries_are_believed(raised, stderr, blamed):
    claim, ending = mock.Mock(**{"artifact.memory_bytes": 1}), parse_ending(stderr)
    assert type(_blame(_translated(RuntimeError(raised)), ending, claim)) is blamed
    assert "farm-agent" not in ending.output + ending.detail
