"""The benchmark runs, and its contenders do the same work. No test asserts a time."""

import json

import jax
import pytest

from benchmarks import __main__ as command
from benchmarks import (
    critics,
    data,
    device_check,
    filtering,
    heads,
    language_models,
    matrices,
    normalising,
    report,
    sampling,
    scoring,
    wrong_answers,
)
from benchmarks.case import KEY_IMPLS
from tests.support import assert_close, quick_jit

SMALL = [
    sampling.categorical(4, 5, draws=3),
    sampling.normal(512),
    scoring.score(4, 5),
    filtering.top_p(4, 9),
    language_models.scores(64, 3, 9, kept=0.5),
    *(normalising.case(name, 4, 5, gradient=True) for name in normalising.WORKS),
    *(critics.case(name, 4, 5) for name in critics.WORKS),
    *(heads.case(name, 4, 2) for name in heads.WORKS),
    *(matrices.case(work, 4, 2) for work in matrices.WORKS),
]


@pytest.mark.slow
@pytest.mark.unoptimized
@pytest.mark.parametrize("case", SMALL, ids=lambda case: case.work)
def test_contenders_match_the_reference(case):
    race = case.build(True)
    for name, contender in {"ours": race.ours, **race.peers}.items():
        if contender.error and KEY_IMPLS[1] in name:  # The same function has run with another key.
            jax.eval_shape(contender.function, *contender.arguments)
        elif contender.error:
            result = jax.device_get(jax.jit(contender.function)(*contender.arguments))
            assert contender.error(result) < 1e-5
            assert contender.error(jax.tree.map(lambda x: x[::-1], result)) > 1e-2


@pytest.mark.slow
@pytest.mark.unoptimized
def test_the_command_prints_and_saves_its_rows(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(command.SUITES, "cpu", SMALL)
    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # Later tests would compile again.
    saved = tmp_path / "rows.json"
    command.main(["--suite", "cpu", "--only", "cholesky", "--rounds", "1", "--json", str(saved)])
    rows = json.loads(saved.read_text())["rows"]
    assert [row["call"] for row in rows] == ["batched", "vmap"]
    times = {name: figures["microseconds"] for name, figures in rows[0]["contenders"].items()}
    assert rows[0]["ratio"] == min(times["jnp"], times["lax"]) / times["ours"]
    assert capsys.readouterr().out.count("| cholesky") == 2


def test_each_work_is_summed_up_by_its_range_and_geometric_mean():
    rows = [{"work": work, "ratio": x} for work, x in [("a", 8), ("b", 1), ("a", 0.5)]]
    assert report.ranges(rows).splitlines() == [
        "a: 0.50x to 8.0x, geometric mean 2.0x",
        "b: 1.00x to 1.00x, geometric mean 1.00x",
    ]


def test_lazy_and_hand_indexing_do_the_same_work():
    race = data.epoch(64, 3, 16, same_shuffle=True).build(False)
    ours, by_hand = (quick_jit(c.function)(*c.arguments) for c in (race.ours, *race.peers.values()))
    assert_close(ours, by_hand, 1e-5)


@pytest.mark.slow
@pytest.mark.unoptimized
def test_the_device_check_runs_to_its_end(tmp_path):
    assert device_check.main(["--small", str(tmp_path)]) == 0
    assert 'failures="0"' in (tmp_path / "tests.xml").read_text()
    rows = json.loads((tmp_path / "benchmark.json").read_text())["rows"]
    assert {row["work"] for row in rows} == {case.work for case in command.SUITES["gpu"]}
    assert json.loads((tmp_path / "check.json").read_text())["benchmark"]["status"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("row", wrong_answers.ROWS, ids=lambda row: row.case)
def test_we_are_right_where_the_readme_says_so(row):
    draws = "bfloat16" in row.case  # About 450 of that class are expected: 4 standard errors.
    assert float(row.ours()) == pytest.approx(row.right, rel=0.19 if draws else 1e-4, abs=0)
