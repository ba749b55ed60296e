import pytest

import farm

MATMUL = "workloads: [matmul]\n"


@pytest.mark.parametrize(
    "engines", ["[tvm, onnxruntime]", "tvm,ORT", "{tvm: , onnxruntime: }", "[tvm, {onnxruntime: {}}, tvm]"]
)
def test_engines_are_a_list_or_a_mapping(write, engines):
    assert farm.load_suite(write(f"{MATMUL}engines: {engines}")).engines == ("tvm", "onnxruntime")


def test_an_option_replaces_its_key_and_keeps_the_settings(write):
    name = write(MATMUL + "engines: {tvm: , openvino: {A: 'NO'}}\nthreads: [1, 4]\nrate: 30Hz\nduration: 10m")
    suite = farm.load_suite(name, engines="openvino", threads="2,3", rate=15, copies=True)
    assert (suite.engines, suite.threads) == (("openvino",), (2, 3))
    assert suite.scenario == {"rate_hz": 15, "duration_seconds": 600, "copies": True}
    assert suite.engine_settings == {"openvino": {"A": "NO"}}


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("engines: [onnxrunime]", 'did you mean "onnxruntime"'),
        ("engines: {tvm: {a: b}}", "tvm takes no settings"),
        ('engines: {litert: {a: "b\\nc"}}', "on one line"),
        ("threads: 0", "threads"),
        ("rate: fast", "calls a second"),
        ("rate: .nan", "calls a second"),
        ("duration: -1", "no length of time"),
    ],
)
def test_a_bad_value_is_refused_with_its_line(write, refusal, line, said):
    message = refusal(farm.load_suite, write(MATMUL + line))
    assert message.startswith("lab.yaml:2: ") and said in message


def test_suites_that_disagree_are_refused(write, refusal):
    names = [write(f"{MATMUL}rate: {rate}", f"{rate}.yaml") for rate in (30, 60)]
    assert "differ in `rate`" in refusal(farm.load_suite, names)
    assert farm.load_suite(names, rate=10).scenario == {"rate_hz": 10}
