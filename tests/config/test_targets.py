import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farm.config.targets import parse_target
from farm.core.errors import InputError


@pytest.mark.parametrize(
    ("text", "target"),
    [
        (" nvidia/jetson-nano ", "nvidia/jetson-nano"),
        ("nvidia/geforce-gt-730-ddr3,128bit", "nvidia/geforce-gt-730-ddr3,128bit"),
        ("CUDA", {"kind": "cuda"}),
        ("opencl -device=mali -model=3588", {"kind": "opencl", "device": "mali", "model": "3588"}),
        ("llvm -mattr=+neon,-aes -mattr=+crc", {"kind": "llvm", "mattr": ["+neon", "-aes", "+crc"]}),
        ("llvm --num-cores 4 -fast-math", {"kind": "llvm", "num-cores": 4, "fast-math": True}),
        ("cuda -host='llvm -mcpu=carmel'", {"kind": "cuda", "host": {"kind": "llvm", "mcpu": "carmel"}}),
        (
            '{"kind": "llvm", "num-cores": 2, "mattr": "+sve"}',
            {"kind": "llvm", "num-cores": 2, "mattr": ["+sve"]},
        ),
    ],
)
def test_targets(text, target):
    assert parse_target(text) == target


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is no target"),
        ("lvm -mcpu=x", 'did you mean "llvm"?'),
        ("llvm mcpu=x", "write -name=value"),
        ("llvm -mcpu", "needs a value"),
        ("llvm -mcpu=a -mcpu=b", "given twice"),
        ("{kind: llvm}", "not valid JSON"),
        ('{"mcpu": "x"}', '"kind" is missing'),
    ],
)
def test_bad_targets(refusal, text, message):
    assert message in refusal(parse_target, text)


PIECES = st.sampled_from(
    [" ", " -mcpu", " -mattr", " -host", " -kind", " -x", "=", "llvm", "a/b", "1", ",", "'", "{"]
)


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.lists(PIECES, max_size=6))
def test_any_string_is_refused_or_survives_json(pieces):
    try:
        target = parse_target("llvm" + "".join(pieces))
    except InputError as error:
        assert str(error).startswith("target: ")
    else:
        assert parse_target(target if isinstance(target, str) else json.dumps(target)) == target
