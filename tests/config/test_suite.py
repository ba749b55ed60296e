import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farm import OnnxModel
from farm.config import load_inventory, load_workloads
from farm.core.errors import InputError
from farm.core.runs.workload import (
    Conv2d,
    Library,
    Matmul,
    Network,
    PythonKernel,
    Schedule,
    Tensor,
    UserFunction,
)


def definitions(*arguments):
    return {workload.name: workload.definition for workload in load_workloads(arguments).workloads}


def test_no_arguments_mean_the_quick_suite():
    assert definitions() == {"matmul": Matmul(), "resnet18": Network("resnet18")}
    assert load_workloads([]).schedules == (Schedule.DEFAULT,)


def test_built_in_names_and_onnx_files(write, tmp_path):
    assert definitions("Dense", "vgg16", write(b"", "models/my net.v2.onnx"), "winograd") == {
        "dense": Matmul("dense"),
        "vgg16": Network("vgg16"),
        "my net.v2": OnnxModel(tmp_path / "models/my net.v2.onnx"),
        "conv3x3-direct": Conv2d(),
        "conv3x3-winograd": Conv2d(algorithm="winograd"),
    }


def test_every_kind_with_paths_relative_to_the_suite(write, tmp_path):
    onnx, npz, py, so = (
        tmp_path / write(b"", f"sub/{name}") for name in ("m.onnx", "in.npz", "k.py", "add.so")
    )
    name = write(
        """
        workloads:
          resnet18: {batch: "2"}
          encoder: {onnx: m.onnx, shapes: {batch: 1, ids: [1], image: 1x3x8x8}, inputs: in.npz}
          mm: {op: MatMul, m: 1, n: 2, k: 3, dtype: fp16}
          conv: {op: conv2d, kernel: 1x7, stride: [2, 2], padding: 0x3}
          mine: {python: "k.py:build", reference: k.py:check}
          prebuilt: {library: add.so, function: add, args: [{shape: [4, 2], dtype: int8}, {shape: 4}]}
        """,
        "sub/suite.yaml",
    )
    assert definitions(name) == {
        "resnet18": Network("resnet18", batch=2),
        "encoder": OnnxModel(onnx, {"batch": 1, "ids": (1,), "image": (1, 3, 8, 8)}, npz),
        "mm": Matmul("matmul", 1, 2, 3, "float16"),
        "conv": Conv2d(kernel=(1, 7), stride=(2, 2), padding=(0, 3)),
        "mine": PythonKernel(UserFunction(py, "build"), UserFunction(py, "check")),
        "prebuilt": Library(so, "add", (Tensor((4, 2), "int8"), Tensor((4,)))),
    }
    assert load_workloads([name]).workloads[2].origin == "sub/suite.yaml:4"


def test_a_list_of_workloads(write, tmp_path):
    write(b"", "m.onnx")
    assert definitions(write("workloads: [resnet50, m.onnx, {name: 01, op: dense}]")) == {
        "resnet50": Network("resnet50"),
        "m": OnnxModel(tmp_path / "m.onnx"),
        "01": Matmul("dense"),
    }


def test_given_schedules_override_the_files(write):
    name = write("workloads: [matmul]\nschedules: Tuned")
    assert load_workloads([name, "naive-vs-default"]).schedules == ("tuned", "naive", "default")
    assert load_workloads([name], ["default,naive", "naive"]).schedules == ("default", "naive")


def test_sweeps_are_named_after_what_varies(write, tmp_path):
    onnx = tmp_path / write(b"", "m.onnx")
    name = write("""
        workloads:
          mm: {op: [matmul, dense], m: [8, 16], n: [4]}
          conv: {op: conv2d, kernel: [1x1, [1, 7]]}
          net: {onnx: m.onnx, shapes: [{seq: 64}, {seq: 128}]}
    """)
    assert definitions(name) == {
        **{f"mm-{op}-m{m}": Matmul(op, m, 4) for op in ("matmul", "dense") for m in (8, 16)},
        "conv-kernel1x1": Conv2d(kernel=(1, 1)),
        "conv-kernel1x7": Conv2d(kernel=(1, 7)),
        "net-seq64": OnnxModel(onnx, {"seq": 64}),
        "net-seq128": OnnxModel(onnx, {"seq": 128}),
    }


def test_a_repeated_name_is_one_workload_or_an_error(write, refusal):
    assert list(definitions("resnet18", "quick", "naive-vs-default")) == ["resnet18", "matmul"]
    found = refusal(load_workloads, [write(b"", "a/model.onnx"), write(b"", "b/model.onnx")])
    assert "a/model.onnx and" in found
    assert "b/model.onnx)" in found
    name = write("workloads:\n  mm: {op: matmul, m: [1, 2]}\n  mm-m2: {op: dense}")
    assert 'duplicate name "mm-m2", first at lab.yaml:2' in refusal(load_workloads, [name])


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{op: matmul, M: 4}", 'unknown key "M"; did you mean "m"?'),
        ("{op: matmul, m: [0, -1]}", "m: must be at least 1, not 0"),
        ("{op: matmul, m: []}", "empty list"),
        ("{op: matmul, m: [2, 2]}", "same name"),
        ("{op: matmul, dtype: flaot32}", 'did you mean "float32"?'),
        ("{op: conv, kernel: 3}", 'did you mean "conv2d"?'),
        ("{op: conv2d, kernel: [1, 3]}", "write 1x3 for height x width, or [1x1, 3x3] for two workloads"),
        ("{op: conv2d, groups: 3}", "must divide"),
        ("{op: conv2d, kernel: 31}", "more than the padded height"),
        ("{op: matmul, model: vgg16}", "exactly one"),
        ("{modle: vgg16}", 'did you mean "model"?'),
        ("{model: net.onnx}", 'did you mean "onnx: net.onnx"?'),
        ("{onnx: nett.onnx}", 'no such file; did you mean "net.onnx"?'),
        ("{onnx: net.onnx, shapes: {batch: -1}}", "shapes.batch: expected a size"),
        ("{python: net.onnx}", "file.py:function"),
        ("{library: net.onnx}", '"function" is missing'),
        ("{library: net.onnx, function: f, args: [{shape: 1, type: int8}]}", 'did you mean "dtype"?'),
        ("resnet-18", 'did you mean "resnet18"?'),
        (json.dumps({"op": "matmul"} | {key: list(range(1, 30)) for key in "mnk"}), "limit of 10,000"),
    ],
)
def test_a_bad_workload_is_one_located_problem(write, refusal, entry, message):
    write(b"", "net.onnx")
    (line,) = refusal(load_workloads, [write(f"workloads:\n  a: {entry}\n")]).splitlines()
    assert line.startswith('lab.yaml:2: workload "a": ')
    assert message in line


def test_the_problems_of_all_arguments_come_at_once(write, refusal):
    arguments = [
        "resnet19",
        "gone.onnx",
        "model.pt",
        write("schedules:\n- naive\n- fast\n"),
        write("", "empty.yaml"),
    ]
    assert refusal(load_workloads, arguments, ["niave"]).splitlines() == [
        'unknown workload "resnet19"; did you mean "resnet18"?',
        "gone.onnx: no such file",
        "model.pt: is a PyTorch checkpoint by its name; load the model in Python and run "
        '`torch.export.save(torch.export.export(model.eval(), (x,)), "model.pt2")`, '
        "where x is an example input",
        'lab.yaml:3: suite: schedules: unknown schedule "fast"; choose from naive, default, tuned',
        'empty.yaml:1: no workloads; list some, as in "workloads: [resnet18]"',
        'unknown schedule "niave"; did you mean "naive"?',
    ]


def test_each_kind_of_file_in_the_others_place(write, refusal):
    assert "pass it with -i" in refusal(load_workloads, [write("devices: {a: {local: true}}")])
    assert "this is a suite" in refusal(load_inventory, write("workloads: [matmul]"))


KEYS = st.sampled_from(["op", "model", "onnx", "python", "library", "m", "kernel", "shapes", "args", "shape"])
VALUES = st.recursive(
    st.sampled_from([None, "", "1", "2", "3x1", "conv2d", "matmul", "s.yaml", "s.yaml:f", "\0", "²"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.sampled_from(["a", "conv2d", "matmul"]), st.dictionaries(KEYS, VALUES, max_size=2) | VALUES)
def test_any_structure_loads_or_is_located(name, entry):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "s.yaml")
        path.write_text(json.dumps({"workloads": {name: entry}}))
        try:
            names = list(definitions(path))
        except InputError as error:
            assert all(line.startswith(f"{path}:1: ") for line in str(error).splitlines())
        else:
            assert names
            assert all(each.startswith(name) for each in names)
