"""The default rules' other options are right, and the search takes only those that win."""

from dataclasses import replace

import pytest

from farm import OnnxModel
from farm.core.runs.artifact import Kernel
from farm.engines.build import build
from farm.measure.tasks import KernelTime
from farm.measure.verify import verify
from farm.tuning.rule_options import winners
from tests.compiler.quantized import models
from tests.compiler.running import expected, request, run


def process(**seconds):
    return [KernelTime(Kernel(f"fused_{name}1_add", "rule"), value) for name, value in seconds.items()]


def test_a_layer_is_judged_by_all_its_kernels_in_its_best_process():
    first = [process(conv_at00000ax=9.0, conv_at00000bx=1.0, conv_at00000cx=1.0)] * 2
    first[1] = process(conv_at00000ax=1.0, conv_at00000bx=1.0, conv_at00000cx=1.0)
    second = [process(in_at00000ax=0.6, out_at00000ax=0.6, conv_at00000bx=0.8, conv_at00000cx=0.99)]
    assert winners({0: first, 1: second}) == {"at00000bx": 1}


@pytest.mark.parametrize("ranks", [{"algorithm": 1}, {"algorithm": 2, "tile": 3, "blocking": 2}], ids=str)
def test_other_options_give_other_code_that_is_right(tmp_path, ranks):
    default = request(OnnxModel(models.convolutions(tmp_path)))
    usual, other = build(default), build(replace(default, ranks=ranks))
    verify(run(other), expected(other), other.reference)
    assert [k.args for k in usual.kernels] != [k.args for k in other.kernels]
    assert all("_at" in kernel.name for kernel in other.kernels if "product" in kernel.rule)
