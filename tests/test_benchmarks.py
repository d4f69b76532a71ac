"""The benchmark runs, and its contenders do the same work. No test asserts a time."""

import inspect
import json
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import policysample as ps
from benchmarks import __main__ as command
from benchmarks import (
    commits,
    data,
    filtering,
    heads,
    hlo,
    language_models,
    matrices,
    normalising,
    page,
    race,
    report,
    sampling,
    scoring,
    suites,
    worker,
    wrong_answers,
)
from benchmarks.case import KEY_IMPLS, distance
from tests.support import assert_close, quick_jit
from tests.test_package import public_objects

SMALL = [
    sampling.categorical(4, 5, draws=3),
    sampling.normal(512),
    scoring.score(4, 5),
    filtering.top_p(4, 9),
    filtering.top_k(4, 9),
    language_models.decoding(16, 64, filters="min-p alone"),
    language_models.scores(64, 3, 9, kept=0.5),
    *(normalising.case(name, 4, 5, gradient=True) for name in normalising.WORKS),
    *(heads.case(name, 4, 2) for name in heads.WORKS),
    heads.in_two_calls("normal", 4, 2),
    *(matrices.case(work, 4, 2) for work in matrices.WORKS),
]


@pytest.mark.slow
@pytest.mark.unoptimized
@pytest.mark.parametrize("case", SMALL, ids=lambda case: case.work)
def test_contenders_match_the_reference(case):
    row = case.build(True)
    for name, contender in {"ours": row.ours, **row.peers}.items():
        if contender.error and KEY_IMPLS[1] in name:  # The same function has run with another key.
            jax.eval_shape(contender.function, *contender.arguments)
        elif contender.error:
            result = jax.device_get(jax.jit(contender.function)(*contender.arguments))
            assert contender.error(result) < 1e-5
            assert contender.error(jax.tree.map(lambda x: x[::-1], result)) > 1e-2


@pytest.mark.slow
@pytest.mark.unoptimized
def test_the_command_times_another_commits_library(monkeypatch, tmp_path, capsys):
    shutil.copytree(commits.ROOT / "policysample", tmp_path / "policysample")
    with (tmp_path / "policysample" / "__init__.py").open("a") as file:
        file.write("import jax\nlinalg.cholesky = jax.numpy.linalg.cholesky\ndel logits.top_p\n")
    monkeypatch.setattr(commits, "library_at", {"old": tmp_path}.get)
    saved = tmp_path / "rows.json"
    only = ["--only", "cholesky, 4 matrices x 4 ", "normal", "top_p, 4 rows x 9"]
    command.main(["--suite", "small", "--against", "old", "--json", str(saved), *only])
    rows = json.loads(saved.read_text())["rows"]
    assert [(x["work"], x["peer"]) for x in rows] == [("cholesky", "old")]
    printed = capsys.readouterr().out
    assert "same: normal draws" in printed
    assert "top_p, 4 rows x 96 classes, batched is left out" in printed
    assert "1 of 2 rows have the program of old" in printed


def test_a_fingerprint_ignores_names_and_order_and_nothing_else():
    def first(x, y):
        return jnp.sin(x) - 2 * jnp.sort(y)

    @jax.named_scope("} %other")
    def renamed(a, b):
        doubled = 2 * jax.jit(jnp.sort)(b)
        return jnp.sin(a) - doubled

    others = (lambda x, y: first(y, x), lambda x, y: jnp.sin(x) - 3 * jnp.sort(y))
    programs = (jax.jit(f).lower(*np.ones((2, 5))).compile() for f in (first, renamed, *others))
    original, same, *different = (hlo.fingerprint(x.as_text()) for x in programs)
    assert same == original
    assert original not in different


def test_a_ratio_is_against_the_fastest_peer_and_ignores_a_drift():
    drift = [1, 1, 9, 9, 9]
    times = {"ours": 2, "slow": 7, "fast": 3, "floor": 1}
    seconds = {name: [x * y for y in drift] for name, x in times.items()}
    seconds["ours"][0] = 99
    summary = race.summary(seconds, {name: {} for name in seconds})
    assert (summary["peer"], summary["ratio"], summary["spread"]) == ("fast", 1.5, 0)


@pytest.mark.parametrize(
    ("ours", "peer", "must", "met"),
    [(100, 96, 0.95, True), (100, 94, 0.95, False), (4, 1.5, 0.95, True), (1, 1.5, 2, False)],
)
def test_only_a_must_of_never_slower_allows_a_few_microseconds(ours, peer, must, met):
    figures = {"ours": {"microseconds": ours}, "jnp": {"microseconds": peer}}
    row = {"peer": "jnp", "ratio": peer / ours, "must": must, "contenders": figures}
    assert report.meets_its_must(row) == met


def test_rows_are_summed_up_by_their_range_and_geometric_mean():
    rows = [{"ratio": x} for x in (32, 0.5, 0.5)]
    assert (report.span(rows), report.mean(rows)) == ("0.50x to 32x", "2.0x")


@pytest.mark.parametrize("path", page.PAGES, ids=lambda path: path.name)
def test_the_tables_are_those_of_the_saved_run(path):
    assert "<!-- table: " in path.read_text()
    assert path.read_text() == page.filled(path), "run python -m benchmarks.page"


def test_the_manual_shows_every_suite_of_functions():
    text = "".join(path.read_text() for path in page.PAGES)
    assert all(f"<!-- table: {x} -->" in text for x in suites.PUBLISHED if "functions" in x)


def test_the_saved_run_has_every_row():
    saved = json.loads(page.RESULTS.read_text())["rows"]
    rows = [row for suite in suites.PUBLISHED for row in worker.rows(suite)]
    assert [{name: row[name] for name in rows[0]} for row in saved] == rows


def test_the_saved_runs_contenders_computed_the_same():
    saved = json.loads(page.RESULTS.read_text())["rows"]
    errors = {report.name(x): report.error(x) for x in saved if x["suite"].startswith("functions")}
    assert sum(error is not None for error in errors.values()) > len(errors) / 2
    assert not {name: x for name, x in errors.items() if x is not None and not x < 2e-3}


def test_the_distance_between_contenders_sees_any_difference():
    ours = [np.array([-np.inf, 2.0]), np.array([3, 4])]
    assert distance(ours, ours) == 0
    assert distance([ours[0], np.array([3, 5])], ours) == 0.25
    assert distance([np.array([0.0, 2.0]), ours[1]], ours) == np.inf
    assert np.isnan(distance([np.array([-np.inf, np.nan]), ours[1]], ours))


UNTIMED = {
    # These wrap or describe other code.
    *("checked", "forward_mode", "implementation", "mappable", "heads.define", "heads.traits_of"),
    *("distrax_compat.Bijector", "distrax_compat.Distribution", "lazy.prefetch"),
    # These make arrays from sizes alone.
    *("linalg.eye", "replay.init", "two_hot.symlog_bins"),
    # These have no closed form, and raise.
    *("Mixture.entropy", "Mixture.kl"),
}
UNTIMED_MODULES = ("envs.", "tape.", "testing.")


def array_functions():
    """Each name as users spell it, and each method of the two heads that are classes."""
    for path, member in public_objects(ps):
        name = re.sub(r"^policysample\.(heads\.(?=\w+\.))?", "", path)
        if member in (ps.Composite, ps.Mixture):
            yield from (f"{member.__name__}.{x}" for x in ps.bernoulli.__all__)
        elif inspect.isroutine(member) or name.startswith("distrax_compat."):
            yield name


def test_every_public_function_of_arrays_has_rows():
    cases = [case for suite in suites.PUBLISHED for case in suites.SUITES[suite]()]
    names = {x for x in array_functions() if not x.startswith(UNTIMED_MODULES)}
    assert names > UNTIMED
    missing = []
    for name in sorted(x for x in names - UNTIMED if not x.endswith(".output_size")):
        own = [case for case in cases if name in case.function.split()]
        if len({case.shape for case in own}) < 2 or not any(case.maps for case in own):
            missing.append(name)
    assert not missing, "give these a small and a large input in benchmarks/functions/"


def test_lazy_and_hand_indexing_do_the_same_work():
    row = data.epoch(64, 3, 16, same_shuffle=True).build(False)
    ours, by_hand = (quick_jit(c.function)(*c.arguments) for c in (row.ours, *row.peers.values()))
    assert_close(ours, by_hand, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("row", wrong_answers.ROWS, ids=lambda row: row.case)
def test_we_are_right_where_the_readme_says_so(row):
    draws = "bfloat16" in row.case  # About 450 of that class are expected: 4 standard errors.
    assert float(row.ours()) == pytest.approx(row.right, rel=0.19 if draws else 1e-4, abs=0)
