"""The rows that run in one process.

Each suite imports its own rows, so that it also runs on a commit that lacks what others need.
"""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from benchmarks.case import Case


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
    from benchmarks.sampling import categorical, normal

    return [
        *(categorical(8192, classes) for classes in (2, 6, 18, 256)),
        *_batched(*(categorical(8192, classes) for classes in (3, 4, 8, 9, 16, 33, 65, 128))),
        *(categorical(*shape) for shape in [(1, 6), (1, 50257), (512, 4096)]),
        categorical(32, 131072, "bfloat16"),
        *_batched(categorical(64, 1024, draws=256)),
        normal(2**20),
        *(top_p(*shape) for shape in [(4096, 2), (4096, 33), (1, 362), (1, 50257)]),
        *_batched(top_p(4096, 12), top_p(4096, 362), top_p(32, 131072)),
    ]


def _scores() -> list["Case"]:
    from benchmarks import normalising
    from benchmarks.scoring import score

    return [
        *(score(4096, classes) for classes in (2, 6, 18, 100)),
        *_batched(*(score(*x) for x in [(4096, 33), (256, 60), (256, 600), (256, 6000)])),
        *(score(1, classes) for classes in (6, 362, 50257)),
        score(32, 131072, "bfloat16"),
        *(
            dataclasses.replace(
                normalising.case(name, *shape, gradient=gradient), maps=shape[1] < 9
            )
            for name in normalising.WORKS
            for gradient in (False, True)
            for shape in [(4096, 6), (4096, 18), (4096, 33), (32, 50257)]
        ),
    ]


def _critics() -> list["Case"]:
    from benchmarks import critics

    return [critics.case(name, 4096, bins) for name in critics.WORKS for bins in (51, 255)]


def _heads() -> list["Case"]:
    from benchmarks import heads

    elementwise = ("bernoulli", "normal", "tanh_normal", "truncated_normal")
    return [
        *(heads.case(name, 4096, 6) for name in heads.WORKS),
        *(heads.case(name, 4096, d) for name in elementwise for d in (1, 3, 17)),
        heads.case("multivariate_normal", 4096, 17),
        *_batched(heads.beyond_the_bounds(4096, 17)),
        *_batched(*(heads.case(name, 1, 6) for name in heads.WORKS)),
        *(heads.in_two_calls(name, 4096, 6) for name in ("categorical", *elementwise)),
    ]


def _compat() -> list["Case"]:
    from benchmarks import compat

    return [*compat.cases(4096, 6), *_batched(*compat.cases(256, 17))]


def _matrices() -> list["Case"]:
    from benchmarks.matrices import WORKS, case

    shapes = [(1, 3), (1, 24), (65536, 2), (4096, 16), (256, 32), (256, 64)]
    return [
        *(case(work, 4096, n) for work in WORKS for n in (4, 8)),
        *_batched(*(case(work, *shape) for work in WORKS for shape in shapes)),
    ]


def _data() -> list["Case"]:
    from benchmarks import data

    return [
        *(
            data.epoch(*shape, same_shuffle=same)
            for same in (False, True)
            for shape in [(4096, 4, 512), (65536, 64, 2048), (8192, 7056, 256)]
        ),
        *(data.replay(work, (17,), "float32", 10**6) for work in ("add", "sample")),
        *(data.replay(work, (84, 84), "uint8", 10**4, frames=4) for work in ("add", "sample")),
        *(data.prioritized(17, 10**digits) for digits in (5, 6, 7)),
        *(data.sequences((17,), "float32", 10**n, length) for n in (5, 6) for length in (8, 64)),
        data.sequences((84, 84), "uint8", 10**4, 8),
    ]


def _for_a_gpu(shrink: int = 1, matrix_sizes: tuple[int, ...] = (4, 8, 16, 32)) -> list["Case"]:
    """Rows that fill a GPU, or with `shrink`, the same work at sizes that test the harness."""
    from benchmarks import filtering, language_models, matrices, sampling, scoring

    many, vocabulary = 2**20 // shrink, 131072 // shrink
    return [
        sampling.categorical(many, 18),
        sampling.categorical(16384 // shrink, 4096),
        sampling.categorical(1024, vocabulary, "bfloat16"),
        sampling.categorical(max(4096 // shrink, 1), 1024, draws=256),
        scoring.score(many, 18),
        scoring.score(8192, vocabulary, "bfloat16"),
        sampling.normal(64 * many),
        filtering.top_p(256, vocabulary),
        language_models.scores(max(4096 // shrink, 2), 896, vocabulary, "bfloat16"),
        language_models.loss(max(4096 // shrink, 2), 896, vocabulary, "bfloat16"),
        language_models.decoding(64, max(vocabulary, 64)),
        *(  # cuSOLVER's `eigh` refuses millions of matrices at once.
            matrices.case(work, (1 if work == "eigh" else 64) * many // n**2, n)
            for work in matrices.WORKS
            for n in matrix_sizes
        ),
    ]


def _small() -> list["Case"]:
    return _batched(*{case.work: case for case in _for_a_gpu(2**14, (2,))}.values())


_ON_A_CPU = (_start, _agents, _lm, _sampling, _scores, _critics, _heads, _compat, _matrices, _data)
PUBLISHED = [suite.__name__[1:] for suite in _ON_A_CPU]
SUITES: dict[str, Callable[[], list["Case"]]] = dict(zip(PUBLISHED, _ON_A_CPU, strict=True))
SUITES |= {"gpu": _for_a_gpu, "small": _small}
