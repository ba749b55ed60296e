"""The arithmetic of open sizes agrees with that of numbers, for every value that the symbols can have."""

import itertools
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import sym

from farm.compiler import sizes
from farm.compiler.statements import substitute

M, N = sizes.symbol("m", 0, 5), sizes.symbol("n", 2, 9)
VALUES = list(itertools.product((0, 1, 4, 5), (2, 3, 8, 9)))
PAIRWISE = [
    operator.add,
    operator.sub,
    operator.mul,
    sizes.smaller,
    sizes.larger,
    sizes.is_less,
    sizes.is_equal,
]
TREES = st.recursive(
    st.sampled_from("mmnn") | st.integers(-3, 6),
    lambda trees: (
        st.tuples(st.sampled_from(PAIRWISE), trees, trees)
        | st.tuples(
            st.sampled_from([operator.floordiv, operator.mod]), trees, st.sampled_from([2, 3, 4, -2, "n"])
        )
    ),
    max_leaves=7,
)


def computed(tree, m, n):
    if isinstance(tree, tuple):
        return tree[0](*(computed(each, m, n) for each in tree[1:]))
    return {"m": m, "n": n}.get(tree, tree)


@settings(max_examples=300, deadline=None)
@given(TREES)
def test_a_size_has_the_values_and_the_bounds_of_its_formula(tree):
    size, wanted = computed(tree, M, N), [computed(tree, m, n) for m, n in VALUES]
    given_values = ({M.asobject(): m, N.asobject(): n} for m, n in VALUES)
    expression, analyzer = sizes.expression(size), sym.Analyzer()
    assert [int(analyzer.simplify(substitute(expression, each))) for each in given_values] == wanted
    assert sizes.bounds(size)[0] <= min(wanted) <= max(wanted) <= sizes.bounds(size)[1]
    assert not sizes.never_negative(size - min(wanted) - 1)
    assert not sizes.never_negative(max(wanted) - 1 - size)


def test_equal_sizes_are_seen_to_be_equal():
    assert (2 * N * N + N - 1) // (N + 1) == 2 * N - 1
    assert ((N + 1) // 2 + 1) // 2 == -(-N // 4)
    assert sizes.smaller(N, 512) == sizes.larger(N, N // 2) == N


def test_an_order_that_depends_on_the_values_is_not_answered():
    with pytest.raises(sizes.NotFixed, match="whether"):
        max(M, N)
