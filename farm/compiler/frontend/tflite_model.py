"""TensorFlow Lite files, through TVM's own front end."""

from __future__ import annotations

from tvm import ir, relax

from farm.compiler import rewrite
from farm.compiler.inspection import operator_name
from farm.compiler.program import MAIN, Program
from farm.core.errors import Unsupported
from farm.core.runs.stages import Stages, sentence
from farm.workloads.case import Case


def load(case: Case, stages: Stages) -> Program:
    assert case.model is not None
    with stages("import"):
        import tflite
        from tvm.relax.frontend.tflite import from_tflite

        model = tflite.Model.GetRootAsModel(case.model.read_bytes(), 0)
        graph = model.Subgraphs(0)
        try:
            mod = from_tflite(model)
        except Exception as error:  # Its converters raise all sorts.
            if any(graph.Tensors(number).Sparsity() for number in range(graph.TensorsLength())):
                raise Unsupported("TVM cannot import its sparse weights; use the dense model") from error
            raise Unsupported(f"TVM cannot import it: {sentence(error)}") from error
        mod[MAIN] = mod[MAIN].without_attr("params")
        return Program(rewrite.apply(mod, _widen_weights), case)


def _widen_weights(builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr | None:
    """Many files store float32 weights in float16. A convolution gets its rule only with constant ones."""
    array = rewrite.constant(builder, call.args[0]) if operator_name(call) == "relax.astype" else None
    return None if array is None else rewrite.as_constant(array.astype(str(call.ty.dtype)))
