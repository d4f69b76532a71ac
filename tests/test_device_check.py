"""`benchmarks.device_check` and its parts, on a CPU. No test asserts how long a call takes."""

import functools
import itertools
import json
import math
import os
import select
import shutil
import subprocess
import sys
import time

import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import commits, isolation, queueing, race, report, winners, worker
from benchmarks.case import Contender
from tests import jobs
from tests.support import assert_equal

PLANTED = """
import os, jax
from policysample._kernels.dispatch import Implementation, Operation
_right = jax.numpy.linalg.cholesky
linalg.cholesky = Operation(
    "planted",
    _right,
    Implementation("right", "any", _right),
    Implementation("wrong", "gpu", lambda a: _right(a).at[-1].mul(1.01), default=lambda a: False),
    Implementation("crashes", "gpu", lambda a: os._exit(9), default=lambda a: False),
    Implementation("too_small", "gpu", _right, fits=lambda a: a.shape[-1] < 4),
    Implementation("for_a_cpu", "cpu", _right, default=lambda a: False),
    core_ndim=2,
)
"""


def job(name, function, *arguments, seconds=300, gigabytes=0):
    return isolation.Job(name, functools.partial(function, *arguments), seconds, gigabytes)


def results_of(*some, processes=3, deadline=math.inf, **limits):
    ended = isolation.run(some, processes=processes, deadline=deadline, **limits)
    return {job.name: result for job, result in ended}


def overlap(first, second):
    return first[0] < second[1] and second[0] < first[1]


def test_jobs_prepare_side_by_side_and_are_timed_alone():
    results = results_of(*(job(i, jobs.timed, x) for i, x in enumerate([0, 1, 1, 0, 0]))).values()
    prepared, measured = ([x[step] for x in results] for step in ("prepared", "measured"))
    assert len(measured) == 5
    assert any(itertools.starmap(overlap, itertools.combinations(prepared, 2)))
    assert not any(overlap(x, y) for x in measured for y in prepared + measured if x is not y)


def test_jobs_that_do_not_fit_in_memory_together_take_turns():
    sizes = {"large": 6, "too large": 11}
    results = results_of(
        *(job(name, jobs.timed, 0.1, gigabytes=x) for name, x in sizes.items()), gigabytes=10
    )
    assert results["large"]["measured"][1] < results["too large"]["prepared"][0]


def test_a_crash_or_a_hang_costs_one_job():
    results = results_of(
        job("crash", jobs.crash),
        job("crash when timed", jobs.when_timed, jobs.crash),
        job("hang", jobs.hang, seconds=1),
        job("hang when timed", jobs.when_timed, jobs.hang, seconds=1),
        job("refuse", jobs.refuse),
        job("fine", jobs.timed, 0),
        processes=6,
    )
    assert {name: x.get("failure") for name, x in results.items()} == {
        "crash": "crashed with status -9",
        "crash when timed": "crashed with status -9",
        "hang": "took more than 1 s",
        "hang when timed": "took more than 1 s",
        "refuse": "ValueError('no such shape')",
        "fine": None,
    }


def test_at_the_deadline_a_job_has_no_result():
    assert results_of(job("hang", jobs.hang), deadline=time.monotonic() + 0.2) == {}


def test_a_job_that_is_stopped_takes_its_children_with_it(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    assert "failure" in results_of(job("hang", jobs.hang_in_a_child, pipe, seconds=2))["hang"]
    select.select([reader], [], [], 5)
    assert os.read(reader, 1) == b""  # This raises while any process has it open to write.
    os.close(reader)


@pytest.mark.parametrize(
    ("megabytes", "multiple", "copies"), [(135, 1, 1), (20, 1, 7), (20, 3, 9), (0.01, 16, 16)]
)
def test_inputs_rotate_past_the_cache(megabytes, multiple, copies):
    x = jnp.zeros(int(megabytes * 1e6), jnp.uint8)
    buffers = {copy[0].unsafe_buffer_pointer() for copy in queueing.rotation([x], multiple)}
    assert len(buffers) == copies


def test_calls_in_a_row_each_have_their_own_arguments():
    results = queueing.in_a_row(jnp.subtract)(*np.int32([[5, 1], [7, 1], [9, 1]]))
    assert_equal(np.array(results), [4, 6, 8])


def test_a_queued_update_leaves_its_contender_whole():
    contender = Contender(jnp.add, [jnp.zeros(3), jnp.ones(3)], updates=True)
    assert queueing.queued(contender).seconds() > 0
    assert_equal(contender.arguments[0], np.zeros(3))


@pytest.mark.parametrize(
    ("amount", "text"),
    [
        (None, "1500 GB/s (50%)"),
        ((0.04, "TFLOP"), "200 TFLOP/s (25%)"),
        ((1, "M steps"), "5000 M steps/s"),
    ],
)
def test_a_rate_is_a_share_of_its_own_ceiling(amount, text):
    row = {"amount": amount, "contenders": {"ours": {"microseconds": 200, "needed_bytes": 3e8}}}
    assert report.rate(race.with_rate(row, {"GB/s": 3000, "TFLOP/s": 800})) == text


def test_the_summary_has_the_winners_and_where_they_change():
    times = {"4": (10, 10, 30, 1), "8": (20, 20, 25, 1), "16": (90, 90, 60, 1)}
    results = [
        {"work": "solve", "shape": n, "call": "batched", "sweep": "n", "variant": variant}
        | {"name": f"{n}, {variant}", "program": variant.replace("default", "op=a")}
        | {"contenders": {"ours": {"microseconds": time}}}
        | ({"failure": "wrong"} if variant == "op=c" else {})
        for n in times
        for variant, time in zip(("default", "op=a", "op=b", "op=c"), times[n], strict=True)
    ]
    assert list(winners.summary(results))[3:8] == [
        "  op: a* 20.0 us, b +25%",
        "solve, 16, batched: 90.0 us",
        "  op: b 60.0 us, a* +50%",
        "crossover in solve, by n: op is a at 8, b at 16",
        "FAILED 4, op=c: wrong",
    ]


@pytest.mark.parametrize("suite", ["gpu", "gpu-agents", "small", "small-agents"])
def test_no_two_rows_share_a_name(suite):
    names = list(map(report.name, worker.rows(suite)))
    assert len(set(names)) == len(names)


@pytest.mark.slow
@pytest.mark.unoptimized
def test_a_run_finds_a_new_operation_and_continues(tmp_path):
    for package in ("policysample", "benchmarks"):
        shutil.copytree(commits.ROOT / package, tmp_path / package)
    with (tmp_path / "policysample" / "__init__.py").open("a") as file:
        file.write(PLANTED)

    def check(*flags):
        command = [
            sys.executable,
            "-m",
            "benchmarks.device_check",
            "out",
            "--small",
            "--processes=2",
        ]
        flags = ["--operations", "planted", "--only", "cholesky, 4 matrices x 4 ", *flags]
        return subprocess.run(command + flags, cwd=tmp_path, capture_output=True, text=True)

    run = check()
    assert run.returncode == 1, run.stderr
    saved = map(json.loads, (tmp_path / "out" / "results.jsonl").read_text().splitlines())
    assert {
        x["variant"]: x.get("failure", "")[:12] for x in saved if x["variant"] != "PyTorch"
    } == {
        "default": "",
        "planted=right": "",
        "planted=wrong": "its error is",
        "planted=crashes": "crashed with",
    }
    assert "planted: right* " in run.stdout
    (row,) = json.loads((tmp_path / "out" / "benchmark.json").read_text())["rows"]
    assert row["contenders"]["ours"]["needed_bytes"] == 2 * (4 * 4 * 4) * 4
    assert row["peer"] in ("jnp", "lax")
    assert check("--list", "--again=failed").stdout.splitlines()[-1].startswith("2 of ")
