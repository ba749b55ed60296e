import json
import re
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from farm.config import load_inventory, load_workloads
from farm.config.schemas import schema, schema_file
from farm.config.suite import SUITES

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted((ROOT / "inventory").glob("*.yaml"))


def kind_of(data):
    return "suite" if "workloads" in data else "inventory"


@pytest.mark.parametrize("kind", ["inventory", "suite"])
def test_the_shipped_schema_is_current(kind):
    assert json.loads(schema_file(kind).read_text()) == schema(kind), "run: python -m farm.config.schemas"


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_examples_load_and_fit_their_schema(path):
    data = yaml.safe_load(path.read_text())
    Draft202012Validator(schema(kind_of(data))).validate(data)
    assert load_workloads([path]).workloads if kind_of(data) == "suite" else load_inventory(path).devices


def test_every_built_in_suite_is_among_the_examples():
    assert {path.resolve() for path in SUITES.iterdir()} <= {path.resolve() for path in EXAMPLES}


@pytest.mark.parametrize("page", ["inventory.md", "suites.md"])
def test_the_manuals_examples_load(write, page):
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert blocks
    for block in blocks:
        for file in re.findall(r"[\w/]+\.(?:onnx|npz|py|so)\b", block):
            write(b"", file)
        data = yaml.safe_load(block)
        Draft202012Validator(schema(kind_of(data))).validate(data)
        name = write(block)
        assert load_workloads([name]).workloads if kind_of(data) == "suite" else load_inventory(name).devices


@pytest.mark.parametrize(
    "text",
    [
        "devices: {a: {bakend: cuda}}",
        "devices: {a: {ssh: {prot: 22}}}",
        "devices: [{local: true}]",
        "workloads: {a: {op: matmul, kernel: 3}}",
        "workloads: {a: {op: matmul, m: [0]}}",
        "workloads: {a: {model: resnet19}}",
    ],
)
def test_the_schemas_catch_mistakes(text):
    data = yaml.safe_load(text)
    assert not Draft202012Validator(schema(kind_of(data))).is_valid(data)
