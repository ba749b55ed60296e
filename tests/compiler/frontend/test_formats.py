import zipfile

import numpy as np
import pytest
from pydantic import TypeAdapter

import farm
from farm import TfliteModel, TorchProgram
from farm.core.errors import InputError
from farm.core.runs.workload import Definition
from farm.engines.build import build
from tests.compiler.running import expected, request, verified
from tests.support import tflite_models


def test_a_tflite_file_is_checked_against_litert_on_the_given_inputs(tmp_path):
    np.savez(tmp_path / "in.npz", x=np.ones((1, 9, 8, 4)))
    artifact = verified(
        TfliteModel(tflite_models.convolution(tmp_path / "m.tflite"), inputs=tmp_path / "in.npz")
    )
    assert artifact.reference.source == "LiteRT" and {kernel.concern for kernel in artifact.kernels} == {None}
    np.testing.assert_allclose(expected(artifact)[0][0, 0, 0], tflite_models.WEIGHTS.sum((1, 2, 3)) + 1, 1e-4)


def test_a_damaged_file_and_a_missing_extra_are_named(tmp_path, monkeypatch):
    (file := tmp_path / "m.tflite").write_bytes(b"no model at all")
    with pytest.raises(farm.FarmError, match=r"m\.tflite is damaged"):
        build(request(TfliteModel(file)))
    with pytest.raises(InputError, match=r"truncated, or not what `torch\.export\.save` writes"):
        TorchProgram(file).check()
    with zipfile.ZipFile(program := tmp_path / "m.pt2", "w") as archive:
        archive.writestr("m/models/model.json", "{}")
    monkeypatch.setattr(TorchProgram, "needs", ("numpy", "absent-package"))
    with pytest.raises(InputError, match="needs absent-package; run `pip install numpy absent-package`"):
        TorchProgram(program).check()


@pytest.mark.parametrize(
    ("name", "code"),
    [("m.pt", "torch.export.save("), ("m.safetensors", "torch.export.save("), ("m.h5", ".export(")],
)
def test_a_file_of_weights_gets_the_line_that_exports_it(tmp_path, name, code):
    (tmp_path / name).write_bytes(b"weights")
    with pytest.raises(InputError) as refusal:
        farm.load_workloads([tmp_path / name])
    assert code in str(refusal.value)


@pytest.mark.parametrize("kind", [TorchProgram, TfliteModel])
def test_a_stored_plan_keeps_the_format(tmp_path, kind):
    stored, definition = TypeAdapter(Definition), kind(tmp_path / "m", {"n": 2})
    assert stored.validate_json(stored.dump_json(definition)) == definition


@pytest.mark.slow
def test_a_program_in_bfloat16_is_widened(tmp_path):
    torch = pytest.importorskip("torch", reason="it needs the `torch` extra")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.last = torch.nn.Embedding(9, 8), torch.nn.Linear(8, 9)
            self.last.weight = self.table.weight
            self.register_buffer("shift", torch.rand(8), persistent=False)

        def forward(self, ids, x):
            h = (self.table(ids) + x + self.shift).float()
            h = (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
            return self.last(h * 0.1767) + torch.ones(9, dtype=x.dtype)

    inputs = torch.arange(3), torch.rand(3, 8).bfloat16()
    torch.export.save(torch.export.export(Model().bfloat16().eval(), inputs), file := tmp_path / "m.pt2")
    artifact = verified(TorchProgram(file))
    assert (artifact.args[1].dtype, artifact.reference.tolerance) == ("float32", 1e-3)
    assert "bfloat16" in artifact.warnings[0]


@pytest.mark.slow
def test_an_exported_program_is_checked_against_pytorch_at_any_size(tmp_path):
    torch = pytest.importorskip("torch", reason="it needs the `torch` extra")
    model = torch.nn.Sequential(torch.nn.Linear(8, 5), torch.nn.GELU()).eval()
    program = torch.export.export(model, (torch.rand(3, 8),), dynamic_shapes=({0: torch.export.Dim("n")},))
    torch.export.save(program, file := tmp_path / "m.pt2")
    for shapes, rows in (({}, 3), ({"input": (7, 8)}, 7)):
        artifact = verified(TorchProgram(file, shapes))
        assert artifact.reference.source == "PyTorch" and expected(artifact)[0].shape == (rows, 5)
