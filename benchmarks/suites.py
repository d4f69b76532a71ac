"""The rows that run in one process.

Each suite imports its own rows, so that it also runs on a commit that lacks what others need.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from benchmarks.case import Case

_Batch = Callable[[int], int]
# For gigabytes of logits, whose gradient is rounded to bfloat16.
_LARGE: dict[str, Any] = {"gigabytes": 20, "tolerance": 1e-2}


def _batched(*cases: "Case") -> list["Case"]:
    return [dataclasses.replace(case, maps=False) for case in cases]


def _start() -> list["Case"]:
    from benchmarks import start_up

    return [
        start_up.outside_the_updates(warm=False, must=1.25),
        start_up.outside_the_updates(warm=True, must=2),
        start_up.until_solved(warm=False, must=1.5),
        start_up.until_solved(warm=True, must=1.5),
    ]


def _agents() -> list["Case"]:
    from benchmarks.agents import training

    return [
        *(
            training("PPO", env, *sizes, must=1.2)
            for env in ("CartPole-v1", "Pendulum-v1")
            for sizes in [(32, 2**16), (4096, 2**19)]
        ),
        training("PPO with Conv", "Breakout-MinAtar", 32, 2**12, must=1),
        training("PPO with Gru", "CartPole-v1", 32, 2**13, must=1),
        training("SAC", "Pendulum-v1", 1, 2000, must=3),
        training("SAC", "Pendulum-v1", 8, 9000, must=3),
        training("DQN", "CartPole-v1", 1, 4000, must=1.5),
        training("DQN", "Acrobot-v1", 40, 101000, must=1.5),
    ]


def _lm() -> list["Case"]:
    from benchmarks.language_models import decoding, loss, scores

    return [
        *(
            loss(*shape, trained=trained, must=must)
            for shape, must in [((1024, 576, 49152), 1.25), ((512, 2048, 32000), 0.95)]
            for trained in ("weights", "nothing")
        ),
        loss(512, 512, 32000, trained="adapter"),
        loss(1024, 576, 49152, "bfloat16"),
        loss(4096, 64, 32000),
        scores(1024, 576, 49152),
        scores(1024, 576, 49152, kept=0.5),
        scores(256, 2048, 32000),
        *(decoding(rows, classes, must=2) for rows in (1, 8, 64) for classes in (50257, 151936)),
        *_batched(
            decoding(64, 151936, "bfloat16", must=2),
            *(
                decoding(*shape, filters=filters)
                for filters in ("top-p alone", "bitmask and top-k")
                for shape in [(1, 50257), (8, 151936)]
            ),
        ),
    ]


def _sampling() -> list["Case"]:
    from benchmarks.filtering import top_p
    from benchmarks.sampling import categorical

    return [
        *(categorical(8192, classes) for classes in (2, 6, 18, 256)),
        *_batched(*(categorical(8192, classes) for classes in (3, 4, 8, 9, 16, 33, 65, 128))),
        *(categorical(*shape) for shape in [(1, 6), (1, 50257), (512, 4096)]),
        categorical(32, 131072, "bfloat16"),
        *_batched(categorical(64, 1024, draws=256)),
        *(top_p(*shape) for shape in [(4096, 2), (4096, 33), (1, 362), (1, 50257)]),
        *_batched(top_p(4096, 12), top_p(4096, 362), top_p(32, 131072)),
    ]


def _scores() -> list["Case"]:
    from benchmarks.scoring import score

    return [
        *(score(4096, classes) for classes in (2, 6, 18, 100)),
        *_batched(*(score(*x) for x in [(4096, 33), (256, 60), (256, 600), (256, 6000)])),
        *(score(1, classes) for classes in (6, 362, 50257)),
        score(32, 131072, "bfloat16"),
    ]


def _heads() -> list["Case"]:
    from benchmarks import heads

    elementwise = ("bernoulli", "normal", "tanh_normal", "truncated_normal")
    return [
        *_batched(*(heads.case(name, 4096, 6) for name in heads.WORKS)),
        *(heads.case(name, 4096, d) for name in ("normal", "tanh_normal") for d in (1, 3, 17)),
        *_batched(*(heads.case(name, 4096, 17) for name in ("bernoulli", "truncated_normal"))),
        *_batched(heads.beyond_the_bounds(4096, 17)),
        *_batched(*(heads.in_two_calls(name, 4096, 6) for name in ("categorical", *elementwise))),
    ]


def _compat() -> list["Case"]:
    from benchmarks import compat

    small = (x for x in compat.cases(256, 17) if "learn" in x.work or "Greedy" in x.work)
    return [*compat.cases(4096, 6), *_batched(*small)]


def _matrices() -> list["Case"]:
    from benchmarks.matrices import case

    shapes = [(4096, 8), (65536, 2), (256, 32), (256, 64)]
    return [
        *(case("cholesky", 4096, n) for n in (4, 8)),
        *_batched(*(case("cholesky", *x) for x in [(1, 3), (1, 24), (4096, 16), *shapes[1:]])),
        *_batched(*(case(work, *x) for work in ("logdet and gradient", "eigh") for x in shapes)),
    ]


def _chains() -> list["Case"]:
    from benchmarks.matrices import case

    works = ("multivariate KL and gradient", "Kalman step", "cho_solve, matrices")
    return _batched(*(case(work, 1024, n) for work in works for n in (4, 11, 28)))


def _data() -> list["Case"]:
    from benchmarks import data

    vectors, images = ((17,), "float32"), ((84, 84), "uint8")
    return [
        data.epoch(4096, 4, 512, same_shuffle=False),
        *(data.replay(work, *vectors, 10**5) for work in data.WORKS),
        data.prioritized(17, 10**5),
        data.sequences(*vectors, 10**5, 8),
        *_batched(
            data.epoch(65536, 64, 2048, same_shuffle=False),
            data.epoch(65536, 64, 2048, same_shuffle=True),
            data.epoch(8192, 7056, 256, same_shuffle=False),
            data.replay("sample", *vectors, 10**6),
            *(data.replay(work, *images, 10**4, frames=4) for work in data.WORKS),
            data.prioritized(17, 10**6),
            *(data.sequences(*vectors, 10**digits, 64) for digits in (5, 6)),
            data.sequences(*images, 10**4, 8),
        ),
    ]


def _functions(module: str) -> list["Case"]:
    from benchmarks import functions

    return functions.cases(module)


def _sweep(size: str, *cases: "Case", **settings: Any) -> list["Case"]:
    """Rows that differ in this size. Only those with a must of their own also run under `vmap`."""
    from benchmarks.race import NEVER_SLOWER

    return [
        dataclasses.replace(x, sweep=size, maps=x.maps and x.must != NEVER_SLOWER, **settings)
        for x in cases
    ]


def _must(must: float, case: "Case", **settings: Any) -> "Case":
    return dataclasses.replace(case, must=must, **settings)


def _logits_for_a_gpu(batch: _Batch, vocabulary: int) -> list["Case"]:
    from benchmarks import normalising
    from benchmarks.filtering import top_k, top_p
    from benchmarks.sampling import categorical, normal
    from benchmarks.scoring import score

    draws = functools.partial(_sweep, tolerance=1e-6)
    return [
        *draws(
            "classes",
            _must(1.8, categorical(batch(2**20), 18)),
            *(categorical(batch(2**26 // classes), classes) for classes in (64, 256, 1024)),
            _must(2.5, categorical(batch(16384), 4096)),
            _must(4, categorical(batch(1024), vocabulary, "bfloat16")),
        ),
        *draws("rows", categorical(1, 151936), categorical(32, 151936)),
        *draws("draws", *(categorical(batch(4096), 1024, draws=n) for n in (16, 256))),
        _must(1.5, normal(256 * batch(2**18))),
        *_sweep(
            "classes",
            _must(1.8, score(batch(2**20), 18)),
            *(score(batch(2**26 // classes), classes) for classes in (64, 256, 4096)),
            _must(2.4, score(batch(8192), vocabulary, "bfloat16"), **_LARGE),
        ),
        *_batched(
            normalising.case("log_softmax", batch(512), vocabulary, gradient=False),
            normalising.case("probs", batch(2**20), 18, gradient=False),
            top_p(batch(256), vocabulary, peaked=True),
        ),
        *_sweep(
            "classes",
            *(top_p(batch(2**18), n) for n in (18, 96)),
            _must(1.45, top_p(batch(256), vocabulary)),
        ),
        *_sweep("classes", top_k(batch(2**18), 96), top_k(batch(64), vocabulary)),
    ]


def _lm_for_a_gpu(batch: _Batch, vocabulary: int) -> list["Case"]:
    from benchmarks.language_models import decoding, loss, scores

    tokens, step = batch(4096), functools.partial(decoding, batch(64), vocabulary)
    return [
        *_sweep("rows", decoding(1, vocabulary), step(must=1.2)),
        *_batched(step(filters="top-p alone"), step(filters="top-p alone", peaked=True)),
        *_batched(step(filters="min-p alone")),
        *_sweep(
            "width",
            loss(tokens, 896, vocabulary, "bfloat16", must=1.7),
            loss(tokens, 4096, vocabulary, "bfloat16"),
            **_LARGE,
        ),
        dataclasses.replace(scores(tokens, 896, vocabulary, "bfloat16"), **_LARGE),
    ]


def _matrices_for_a_gpu(batch: _Batch) -> list["Case"]:
    from benchmarks.matrices import case

    def by_size(work: str, entries: int, sizes: Sequence[int], musts: Any) -> list["Case"]:
        cases = {n: case(work, batch(entries // n**2), n) for n in sizes}
        return _sweep("n", *(_must(musts.get(n, x.must), x) for n, x in cases.items()))

    sizes = (4, 8, 12, 16, 32)
    others = ("logdet", "cholesky and gradient", "cho_solve, vectors", "cho_solve, matrices")
    return [
        *by_size("cholesky", 2**26, sizes, {16: 2.5}),
        *_sweep("batch", case("cholesky", 256, 8), case("cholesky", 16384, 8)),
        *by_size("logdet and gradient", 2**26, sizes, {16: 2.5}),
        # cuSOLVER's `eigh` refuses millions of matrices at once.
        *by_size("eigh", 2**20, sizes, {4: 5, 8: 5}),
        *(x for work in others for x in by_size(work, 2**24, (8, 16), {})),
    ]


def _for_a_gpu(batch: _Batch = int, vocabulary: int = 131072) -> list["Case"]:
    """Sweeps at sizes that fill a GPU. `batch` may shrink their numbers of rows."""
    logits, lm = (suite(batch, vocabulary) for suite in (_logits_for_a_gpu, _lm_for_a_gpu))
    return [*logits, *lm, *_matrices_for_a_gpu(batch)]


def _small() -> list["Case"]:
    """The first two rows of each work in `_for_a_gpu`, at sizes that test the harness."""
    works: dict[str, list[Case]] = {}
    for case in _for_a_gpu(lambda rows: 4, 2048):
        works.setdefault(case.work, []).append(dataclasses.replace(case, maps=False, gigabytes=0))
    return [case for cases in works.values() for case in cases[:2]]


def _agents_for_a_gpu(
    ppo_envs: Sequence[int] = (1024, 4096, 16384), envs: int = 250, updates: int = 8
) -> list["Case"]:
    from benchmarks.agents import training

    def runs(suffix: str) -> list["Case"]:
        steps = 1000 + updates * 125 * envs  # With the warm-up.
        ppo = functools.partial(training, f"PPO{suffix}", "CartPole-v1", must=1.2)
        return [
            *_sweep("environments", *(ppo(n, updates * 128 * n) for n in ppo_envs)),
            training(f"SAC{suffix}", "Pendulum-v1", envs, steps, must=1),
            training(f"DQN{suffix}", "CartPole-v1", envs, steps, must=1),
        ]

    boards = max(ppo_envs[0] // 4, 4)
    conv = training("PPO with Conv", "Breakout-MinAtar", boards, updates * 128 * boards, must=1)
    return [*runs(" alone"), *runs(""), conv]


_SWEEPS = (_start, _agents, _lm, _sampling, _scores, _heads, _compat, _matrices, _chains, _data)
_FUNCTIONS = sorted(x.stem for x in Path(__file__).with_name("functions").glob("[!_]*.py"))
SUITES: dict[str, Callable[[], list["Case"]]] = {suite.__name__[1:]: suite for suite in _SWEEPS}
SUITES |= {f"functions.{name}": functools.partial(_functions, name) for name in _FUNCTIONS}
PUBLISHED = list(SUITES)
SUITES |= {"gpu": _for_a_gpu, "gpu-agents": _agents_for_a_gpu}
SUITES |= {"small": _small, "small-agents": lambda: _agents_for_a_gpu([4], envs=2, updates=1)}
