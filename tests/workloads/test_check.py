import numpy as np
import onnx
import pytest

from farm import OnnxModel
from farm.core.errors import InputError
from farm.core.runs.workload import Conv2d, Library, Matmul, Network, PythonKernel, UserFunction, Workload
from farm.workloads import user_code
from farm.workloads.check import check_workload
from tests.compiler import onnx_models

TEXT = (
    "(int64[batch, length] ids, int64[batch, length] mask) => (float[?, ?, ?] y) { y = Gather(table, ids) }"
)


def refused(definition, message):
    with pytest.raises(InputError, match=rf'^suite.yaml:3: workload "w": .*{message}'):
        check_workload(Workload("w", definition, "suite.yaml:3"))


@pytest.fixture
def model(tmp_path):
    return onnx_models.write(tmp_path / "m.onnx", TEXT, table=(100, 16))


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        (Matmul(dtype="flaot16"), 'did you mean "float16"'),
        (Conv2d(groups=3), "multiples of groups"),
        (Conv2d(height=2, kernel=(7, 7)), "larger than the padded image"),
        (Conv2d(stride=(2, 2), algorithm="winograd"), "winograd needs"),
        (Network("resnet19"), 'did you mean "resnet18"'),
        (Network("vgg16", image_size=8), "at least 32"),
    ],
)
def test_built_ins(definition, message):
    refused(definition, message)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"PK\x03\x04" + bytes(30), "PyTorch"),
        (b"\x1c\0\0\0TFL3" + bytes(30), "TensorFlow Lite"),
        (b'\x10\0\0\0\0\0\0\0{"weight":{}}   ', "safetensors"),
        (b"<!DOCTYPE html>", "web page"),
        (b"hello", "not an ONNX model"),
    ],
)
def test_other_files_are_named(model, content, message):
    model.write_bytes(content)
    refused(OnnxModel(model), message)


def test_a_model_cut_off_anywhere_is_truncated(model):
    data = model.read_bytes()
    for length in (*range(1, len(data), 97), len(data) - 1):
        model.write_bytes(data[:length])
        refused(OnnxModel(model), "truncated")


def test_missing_and_short_external_data(model):
    onnx.save(onnx.load(model), model, save_as_external_data=True, location="weights")
    model.with_name("weights").write_bytes(b"short")
    refused(OnnxModel(model), "weights.*is truncated")
    model.with_name("weights").unlink()
    refused(OnnxModel(model), "weights, which is missing")


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({}, r"leaves the size of length open; give shapes: \{length: N\}"),
        ({"lenght": 8}, 'did you mean "length"'),
        ({"ids": 8}, "give a list of sizes"),
        ({"ids": (1, 2, 3)}, r"not \[1, 2, 3\]"),
        ({"ids": (1, 8), "length": 9}, r"length=9\], not \[1, 8\]"),
    ],
)
def test_shapes(model, shapes, message):
    refused(OnnxModel(model, shapes), message)


def test_given_inputs(model, tmp_path):
    file = tmp_path / "in.npz"
    refused(OnnxModel(model, inputs=file), "cannot read")
    file.write_text("1, 2, 3")
    refused(OnnxModel(model, inputs=file), "not an .npz file")
    np.savez(file, id=np.zeros((1, 4), "int64"))
    refused(OnnxModel(model, inputs=file), 'no input "id"; did you mean "ids"')
    np.savez(file, ids=np.zeros((1, 4), "float32"))
    refused(OnnxModel(model, inputs=file), "is float32, but m.onnx takes int64")


def test_python_is_checked_without_running_it(tmp_path):
    file = tmp_path / "kernels.py"
    refused(PythonKernel(UserFunction(file, "build")), "cannot read")
    file.write_text("def build(:")
    refused(PythonKernel(UserFunction(file, "build")), "not valid Python")
    file.write_text("raise SystemExit\ndef build(): pass")
    check_workload(Workload("w", PythonKernel(UserFunction(file, "build"))))
    refused(PythonKernel(UserFunction(file, "build"), UserFunction(file, "biuld")), 'did you mean "build"')


def test_a_library_must_be_elf(tmp_path):
    (tmp_path / "add.so").write_text("int main() { return 0; }")
    refused(Library(tmp_path / "add.so", "add"), "not an ELF file")


def test_a_python_file_is_read_in_the_encoding_that_it_declares(tmp_path):
    (tmp_path / "old.py").write_bytes("# coding: latin-1\ndef größe(): return 'ß'".encode("latin-1"))
    function = UserFunction(tmp_path / "old.py", "größe")
    user_code.check(function)
    with user_code.UserCode().function(function) as found:
        assert found() == "ß"
