"""A built-in operator as a Relax function, so that it is compiled just as it would be in a network."""

from __future__ import annotations

from dataclasses import replace

from tvm import IRModule, relax

from farm.compiler.program import MAIN, Program
from farm.core.runs.stages import Stages
from farm.core.runs.workload import Conv2d, Matmul, Tensor
from farm.workloads.case import Case


def load(operator: Matmul | Conv2d, case: Case, stages: Stages) -> Program:
    with stages("import"):
        a, b = _variable("a", case.args[0]), _variable("b", case.args[1])
        if isinstance(operator, Matmul):
            product = relax.op.matmul(a, relax.op.permute_dims(b) if operator.op == "dense" else b)
            return Program(_function([a, b], product), case)
        # As constants, the weights are packed or transformed here and not in the timed part.
        weights = relax.const(case.inputs[1], operator.dtype)
        conv = relax.op.nn.conv2d(
            a, weights, operator.stride, operator.padding, operator.dilation, operator.groups
        )
        image_alone = replace(case, args=case.args[:1], inputs={0: case.inputs[0]})
        return Program(_function([a], conv), image_alone, algorithm=operator.algorithm)


def _variable(name: str, tensor: Tensor) -> relax.Var:
    return relax.Var(name, relax.TensorType(tensor.shape, tensor.dtype))


def _function(parameters: list[relax.Var], value: relax.Expr) -> IRModule:
    builder = relax.BlockBuilder()
    with builder.function(MAIN, parameters):
        with builder.dataflow():
            output = builder.emit_output(value)
        builder.emit_func_output(output)
    return builder.get()
