"""No message holds a raw check of TVM's, or its printed IR."""

import pytest
import tvm
from tvm import relax, te, topi

from farm.core.runs.stages import plain, sentence


def tensor(*shape, dtype="float32"):
    return relax.Var("x", relax.TensorType(shape, dtype))


def typed(call):
    return relax.BlockBuilder().normalize(call)


def not_lowered():
    builder, x = relax.BlockBuilder(), tensor(3)
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit(relax.op.nn.relu(x)))
    tvm.get_global_func("relax.VMCodeGen")(relax.ExecBuilder(), builder.get())


@pytest.mark.parametrize(
    ("fail", "reason"),
    [
        (
            lambda: typed(relax.op.add(tensor(3, 4), tensor(5))),
            "In add, the first input shape at dim 1 is 4 and",
        ),
        (lambda: typed(relax.op.add(tensor(3), tensor(3, dtype="int8"))), "on the RHS (Type of int8[3])"),
        (lambda: typed(relax.op.reshape(tensor(3, 4), (5,))), "the old shape is [3, 4], with product 12"),
        (lambda: topi.transpose(te.placeholder((3, 4)), (0, 0)), "repeated axis in transpose"),
        (lambda: tvm.runtime.empty((2,)).copyto(tvm.runtime.empty((3,))), "size in bytes must exactly match"),
        (not_lowered, "TVM has no code for its operator nn.relu"),
    ],
)
def test_only_the_reason_is_left(fail, reason):
    with pytest.raises((ValueError, TypeError, RuntimeError)) as caught:
        fail()
    assert reason in (text := sentence(caught.value))
    assert not any(raw in text for raw in ("Check failed", "is false", "R.", "T.", "ir.", " vs. "))


def test_a_check_without_a_reason_is_put_in_words():
    raw = "[10:00:00] /project/src/relax/op.cc:12: InternalError: Check failed: (n != nullptr) is false: "
    assert plain(raw) == "TVM stopped at a case that it does not handle"
