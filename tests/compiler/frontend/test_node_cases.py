"""ONNX's own operator tests. CI runs a sample of them, and `slow` all."""

from collections import Counter

import pytest

from tests.compiler.frontend import node_cases

EVERY = 23
"""Of the tests in order of name. Most operators have fewer tests than this, or they are much alike."""


@pytest.fixture(scope="module")
def cases():
    return sorted(node_cases.cases(), key=lambda case: case.name)


def passing_share(cases):
    counts = Counter()
    for case in cases:
        status, why = node_cases.outcome(case)
        counts[status] += 1
        if status == "unsupported":
            assert any(node.op_type in why for node in case.model.graph.node), (case.name, why)
        elif status == "unverified":
            assert "random" in why, (case.name, why)
        else:
            assert status in ("ok", "gives NaN"), (case.name, why)
    return counts["ok"] / (counts.total() - counts["gives NaN"])


def test_a_sample_is_right_or_refused_by_name(cases):
    assert passing_share(cases[::EVERY]) >= 0.95


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_all_are_right_or_refused_by_name(cases):
    assert passing_share(cases) >= 0.97
