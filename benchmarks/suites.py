"""The rows that are run together. `must` is the least ratio to the fastest peer that we accept."""

import dataclasses

from benchmarks import (
    agents,
    compat,
    critics,
    data,
    filtering,
    heads,
    language_models,
    matrices,
    normalising,
    sampling,
    scoring,
)
from benchmarks.case import Case


def _for_a_gpu(shrink: int, matrix_sizes: tuple[int, ...]) -> list[Case]:
    """Rows that fill a GPU, or with `shrink`, the same work at sizes that test the harness."""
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
        *(matrices.case(w, 64 * many // n**2, n) for w in matrices.WORKS for n in matrix_sizes),
    ]


SUITES: dict[str, list[Case]] = {
    "cpu": [
        sampling.categorical(4096, 6, must=5),
        sampling.categorical(4096, 18, must=12),
        sampling.categorical(512, 4096, must=10),
        sampling.categorical(32, 131072, "bfloat16", must=15),
        sampling.categorical(64, 1024, draws=256, must=70),
        scoring.score(4096, 18, must=1.2),
        scoring.score(32, 131072, "bfloat16", must=4),
        sampling.normal(2**20, must=1),
        filtering.top_p(32, 131072, must=7),
        matrices.case("cholesky", 4096, 4, must=6),
        matrices.case("cholesky", 4096, 8, must=2.5),
        matrices.case("cholesky", 4096, 16, must=1.4),
        matrices.case("logdet and gradient", 4096, 4, must=10),
        matrices.case("logdet and gradient", 4096, 8, must=3),
        matrices.case("eigh", 4096, 4, must=3),
        matrices.case("eigh", 4096, 8, must=1),
    ],
    "gpu": _for_a_gpu(1, (4, 8, 16, 32)),
    "small": [
        dataclasses.replace(case, maps=False)
        for case in {case.work: case for case in _for_a_gpu(2**14, (2,))}.values()
    ],
    "classes": [
        case(rows, classes)
        for case in (sampling.categorical, scoring.score, filtering.top_p)
        for rows, classes in [
            (4096, 2),
            (4096, 12),
            (4096, 33),
            (4096, 100),
            (4096, 362),
            (32, 50257),
            (1, 6),
            (1, 362),
            (1, 50257),
        ]
    ],
    "counts": [
        dataclasses.replace(sampling.categorical(8192, classes), maps=False)
        for classes in (2, 3, 4, 6, 8, 9, 12, 16, 18, 24, 32, 33, 48, 64, 65, 100, 128, 191, 256)
    ],
    "softmax": [
        normalising.case(name, *shape, gradient=gradient)
        for name in normalising.WORKS
        for gradient in (False, True)
        for shape in [(4096, 6), (4096, 18), (4096, 33), (32, 50257)]
    ],
    "heads": [
        *(heads.case(name, rows, 6) for rows in (4096, 1) for name in heads.WORKS),
        *(heads.case("multivariate_normal", rows, 17) for rows in (4096, 1)),
        *(
            heads.case(name, 4096, d)
            for name in ("bernoulli", "normal", "tanh_normal", "truncated_normal")
            for d in (3, 17)
        ),
    ],
    "critics": [critics.case(name, 4096, bins) for name in critics.WORKS for bins in (51, 255)],
    "compat": [*compat.cases(4096, 6), *compat.cases(256, 17)],
    "matrices": [
        matrices.case(work, batch, n)
        for work in matrices.WORKS
        for n in (1, 2, 3, 8, 9, 24, 25, 64)
        for batch in (1, 256, 65536)
        if batch * n**3 <= 2**26
    ],
    "scaling": [
        *(
            dataclasses.replace(case(*shape), maps=False)
            for case in (sampling.categorical, scoring.score)
            for shape in [
                *((256, classes) for classes in (6, 60, 600, 6000, 60000)),
                *((rows, 18) for rows in (4, 40, 400, 4000, 40000, 400000)),
            ]
        ),
        *(
            dataclasses.replace(matrices.case(work, 4096, n), maps=False)
            for work in matrices.WORKS
            for n in (2, 3, 6, 12)
        ),
    ],
    "lm": [
        *(
            language_models.loss(*shape, trained=trained, must=must)
            for shape, must in [((1024, 576, 49152), 1.25), ((512, 2048, 32000), 0.95)]
            for trained in ("weights", "nothing")
        ),
        language_models.loss(512, 512, 32000, trained="adapter"),
        language_models.loss(1024, 576, 49152, "bfloat16"),
        language_models.loss(4096, 64, 32000),
        language_models.scores(1024, 576, 49152, must=1.25),
        language_models.scores(1024, 576, 49152, kept=0.5, must=2),
        language_models.scores(1024, 576, 49152, "bfloat16"),
        language_models.scores(256, 768, 50257),
        language_models.scores(4096, 64, 32000),
        language_models.scores(256, 2048, 32000),
        *(
            language_models.decoding(rows, classes, must=2)
            for rows in (1, 8, 64)
            for classes in (50257, 151936)
        ),
        language_models.decoding(64, 151936, "bfloat16", must=2),
        *(
            language_models.decoding(*shape, filters=filters)
            for filters in ("top-p alone", "bitmask and top-k")
            for shape in [(1, 50257), (8, 151936)]
        ),
    ],
    "agents": [
        *(
            agents.training("ppo", env, *sizes, must=1.3)
            for env in ("CartPole-v1", "Pendulum-v1")
            for sizes in [(32, 2**15), (4096, 2**19)]
        ),
        agents.training("conv ppo", "Breakout-MinAtar", 32, 2**13, must=1),
        agents.training("gru ppo", "CartPole-v1", 32, 2**14, must=1),
        agents.training("sac", "Pendulum-v1", 1, 2000, must=2.7),
        agents.training("sac", "Pendulum-v1", 8, 9000, must=2.7),
        agents.training("dqn", "CartPole-v1", 1, 4000, must=1.5),
        agents.training("dqn", "CartPole-v1", 8, 25000, must=1.5),
        agents.training("dqn", "Acrobot-v1", 40, 101000, must=1.5),
    ],
    "data": [
        *(
            data.epoch(*shape, same_shuffle=same)
            for same in (False, True)
            for shape in [(4096, 4, 512), (65536, 64, 2048), (8192, 7056, 256)]
        ),
        *(
            data.replay(work, obs, dtype, capacity * factor, frames)
            for work in ("add", "sample")
            for obs, dtype, capacity, frames in [
                ((17,), "float32", 100_000, 1),
                ((84, 84), "uint8", 10_000, 4),
            ]
            for factor in (1, 10)
        ),
        *(data.prioritized(17, 10**digits) for digits in (5, 6, 7)),
        *(data.sequences((17,), "float32", 10**n, length) for n in (5, 6) for length in (8, 64)),
        data.sequences((84, 84), "uint8", 10_000, 8),
    ],
}
