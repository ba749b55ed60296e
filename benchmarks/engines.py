"""Each engine's time through the farm against its own Python API's, on this machine.

    python -m benchmarks.engines MODEL.onnx | MODEL.tflite ...

The two sides alternate, each in new processes, with the same cores and number of threads.
Install OpenVINO with `pip install --no-deps openvino`: its one other dependency uploads telemetry.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import util
from pathlib import Path

import farm
from farm.core.runs.stages import Stages
from farm.engines.runtimes import openvino as openvino_engine
from farm.workloads import models

WARM_UP_SECONDS, TIMED_SECONDS = 0.1, 0.3


def onnxruntime_call(model, inputs, threads):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    feed = {each.name: array for each, array in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feed)


def openvino_call(model, inputs, threads):
    import openvino

    settings = {**openvino_engine.ENGINE.settings({}, "cpu"), "INFERENCE_NUM_THREADS": threads}
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    request.infer(inputs)
    return lambda: request.infer(share_outputs=True)


def litert_call(model, inputs, threads):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(model), num_threads=threads)
    interpreter.allocate_tensors()
    for each, array in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(each["index"], array)
    return interpreter.invoke


CALLS = {"onnxruntime": onnxruntime_call, "openvino": openvino_call, "litert": litert_call}


def own_time(engine, model, inputs, threads):
    call = CALLS[engine](model, inputs, threads)
    for seconds in (WARM_UP_SECONDS, TIMED_SECONDS):
        samples, end = [], time.perf_counter() + seconds
        while (start := time.perf_counter()) < end:
            call()
            samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def compare(fleet, name, engine, rounds):
    suite = farm.load_suite(name, engines=[engine])
    once = farm.RunOptions(sampling=farm.Sampling(min_processes=1, max_processes=1))
    pairs = []
    with models.model_case(suite.workloads[0], Stages(), False, None) as case:
        for _ in range(rounds):
            [result] = fleet.run(suite, options=once).results
            if not result.verified:
                sys.exit(f"{name}, {engine}: {result.status}: {result.error}")
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                own = process.submit(
                    own_time, engine, case.original or case.model, [*case.inputs.values()], result.threads
                )
            pairs.append((result.median_seconds, own.result()))
    ours, theirs = (statistics.median(side) * 1e3 for side in zip(*pairs, strict=True))
    ratio = statistics.median(through / own for through, own in pairs)
    fastest = min(through for through, _ in pairs) / min(own for _, own in pairs)
    cells = f"{ours:.3g} | {theirs:.3g} | {ratio:.2f} | {fastest:.2f}"
    print(f"| {Path(name).stem} | {engine} | {cells} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    if util.find_spec("openvino_telemetry") or not util.find_spec("openvino"):
        sys.exit("run `pip install --no-deps openvino`, and uninstall openvino-telemetry")
    print("| Model | Engine | Through the farm, ms | Its Python API, ms | Median ratio | Of the fastest |")
    print("|---|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FARM_HOME"] = scratch
        with farm.connect() as fleet:
            for name in options.models:
                for engine in ("litert",) if name.endswith(".tflite") else ("onnxruntime", "openvino"):
                    compare(fleet, name, engine, options.rounds)


if __name__ == "__main__":
    main()
