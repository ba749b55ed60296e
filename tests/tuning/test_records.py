"""What `tuned` builds from a file of choices, and the database beside it."""

import json
from dataclasses import replace

import pytest
import tvm
from tvm.s_tir import meta_schedule as ms

from farm.compiler import records
from farm.compiler.records import Choice
from farm.core.errors import BuildFailed, FarmError, Unsupported
from farm.core.lab.platform import Facts, Gpu
from farm.core.runs.workload import Matmul
from farm.engines import cache
from farm.engines.build import build
from farm.tuning import database, search, worker
from tests.compiler import running
from tests.tuning import kernels

MATMUL = Matmul(m=24, n=128, k=16)


@pytest.fixture
def tuned(tmp_path):
    return replace(running.request(MATMUL, "tuned"), records=tmp_path)


def searching(func, platform, opened):
    target = search.target_for(Facts(platform, ""))
    return search.Search(func, target, opened, opened.get_all_tuning_records())


def with_trials(func, platform, opened, count):
    found = searching(func, platform, opened)
    for number, candidate in enumerate(found.propose(count, search.cost_model(), lambda: None), 1):
        found.learn(candidate, [float(number)])
    return found


def choose(request, **fields):
    """Writes a choice for the product's kernel, which has a record unless `fields` say otherwise."""
    source = worker.sources(request.workload, request.platform)[-1]
    func = tvm.ir.load_json(source.unscheduled)
    [(_, trace)] = with_trials(func, request.platform, ms.database.MemoryDatabase(), 1).fastest(1)
    file = records.choices_file(request.records, request.workload, request.platform)
    records.write(
        file,
        {source.digest: replace(Choice(source.default_digest, trace, edition=records.EDITION), **fields)},
    )
    return file


def test_a_chosen_record_is_built_and_named(tuned):
    choose(tuned)
    artifact = build(tuned)
    pack, product = artifact.kernels
    assert product.rule == "tuning record" and pack.rule.endswith("(default: not tuned)")
    [got], [wanted] = running.run(artifact), running.expected(artifact)
    assert running.error(got, wanted) <= artifact.reference.tolerance


def test_without_a_winner_the_default_is_built_and_says_why(tuned):
    choose(tuned, trace=None, reason="tuning found nothing faster")
    default = build(running.request(MATMUL)).kernels[-1].rule
    assert build(tuned).kernels[-1].rule == f"{default} (default: tuning found nothing faster)"


def test_a_record_that_beat_another_default_rule_is_not_used(tuned):
    choose(tuned, default="0" * 16)
    assert build(tuned).kernels[-1].rule.endswith("(default: its tuning is out of date)")


def test_records_serve_only_their_workload_and_target(tuned):
    choose(tuned)
    other_target = running.request(MATMUL, "tuned", {"kind": "llvm", "mcpu": "generic"})
    for other in (other_target, running.request(replace(MATMUL, m=8), "tuned")):
        with pytest.raises(Unsupported, match=r"no tuning records.*farm tune"):
            build(replace(other, records=tuned.records))


def test_the_cache_key_covers_the_choices_of_tuned_builds_only(tuned):
    default = replace(running.request(MATMUL), records=tuned.records)
    keys, default_key = [cache.key(tuned)], cache.key(default)
    for fields in ({}, {"trace": None}):
        choose(tuned, **fields)
        keys.append(cache.key(tuned))
    assert len(set(keys)) == 3 and cache.key(default) == default_key


def test_damaged_choices_say_how_to_make_them_again(tuned):
    choose(tuned).write_text("[1")
    with pytest.raises(BuildFailed, match=r"damaged.*--trials 0"):
        build(tuned)


def test_unlike_gpus_with_one_target_keep_their_records_apart(tuned):
    gpus = [Gpu(name, 1, 1, 256, 1, False) for name in ("Mali-G52 r1", "../Mali-G610")]
    first, second = (records.target_name(replace(tuned.platform, gpu=gpu)) for gpu in gpus)
    assert "mali-g52-r1" in first and "mali-g610" in second and "/" not in second


def test_a_later_search_tries_only_new_candidates(tuned):
    for count in (search.RANDOM_TRIALS, 8):  # The second is guided by the first's records.
        with database.opened(tuned.records) as opened:
            found = with_trials(kernels.product(), tuned.platform, opened, count)
    schedules = {r.as_measure_candidate().sch.mod.script() for r in opened.get_all_tuning_records()}
    assert len(schedules) == found.trials == search.RANDOM_TRIALS + 8


def test_replaying_a_record_leaves_the_kernel_as_it_was(tuned):
    func = kernels.product()
    before = records.digest(func)
    for _, trace in with_trials(func, tuned.platform, ms.database.MemoryDatabase(), 3).fastest(3):
        assert records.digest(records.replay(func, trace)) != before == records.digest(func)


def test_a_search_gives_up_when_told_to(tuned):
    checks = []

    def check():
        checks.append(None)
        if len(checks) > 5:
            raise RuntimeError("stop now")

    found = searching(kernels.product(), tuned.platform, ms.database.MemoryDatabase())
    with pytest.raises(Exception, match="stop now"):
        found.propose(1000, search.cost_model(), check)
    assert len(checks) < 100


def test_a_torn_last_line_costs_one_record(tuned):
    with database.opened(tuned.records) as opened:
        with_trials(kernels.product(), tuned.platform, opened, 3)
    file = tuned.records / "database_tuning_record.json"
    file.write_bytes(file.read_bytes()[:-20])
    with database.opened(tuned.records) as opened:
        assert len(opened) == 2
        with_trials(kernels.product(), tuned.platform, opened, 1)
    assert len([json.loads(line) for line in file.read_text().splitlines()]) == 3


def test_a_damaged_database_is_named(tmp_path):
    (tmp_path / "database_workload.json").write_text("nonsense\n")
    with pytest.raises(FarmError, match="are damaged"), database.opened(tmp_path):
        pass


def test_one_search_at_a_time_for_a_target(tmp_path):
    with database.opened(tmp_path), pytest.raises(FarmError, match="another"), database.opened(tmp_path):
        pass
