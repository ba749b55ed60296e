"""TFLite files on PoCL, with Mali's rules."""

from farm import TfliteModel
from farm.engines.build import build
from farm.measure.verify import verify
from tests.compiler import running
from tests.gpu import sessions
from tests.support.tflite_writer import Writer


def test_a_kernel_that_joins_very_many_operators_runs(tmp_path):
    w = Writer()
    x = w.input(2, 8)
    for _ in range(26):
        x = w.op("TANH", [w.op("LOGISTIC", [x])])
    model = TfliteModel(w.write(tmp_path / "m.tflite", x))
    artifact = build(running.request(model, target=sessions.MALI))
    assert len(artifact.kernels) == 1 and "and_more" in artifact.kernels[0].name
    with sessions.pocl_session() as opened:
        verify(opened.run(artifact), running.expected(artifact), artifact.reference)


def test_a_running_sum_is_right_where_threads_do_not_run_in_step(tmp_path):
    w = Writer()
    model = TfliteModel(
        w.write(tmp_path / "m.tflite", w.op("CUMSUM", [w.input(2, 700), w.constant(1)], None, "Cumsum"))
    )
    artifact = build(running.request(model, target=sessions.MALI))
    with sessions.pocl_session() as opened:
        verify(opened.run(artifact), running.expected(artifact), artifact.reference)
