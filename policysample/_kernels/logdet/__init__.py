"""The log-determinant of positive-definite matrices `[..., n, n]`, alone or with its gradient."""

from policysample._kernels.dispatch import Implementation, Operation
from policysample._kernels.linalg.sizes import crossover, kernels, up_to
from policysample._kernels.logdet import entries, matrices, reference

# The log-determinant and the `failure` of `Logdet`.
logdet = Operation(
    "logdet",
    reference.logdet,
    Implementation("fused", "cpu", entries.logdet, up_to(8), crossover(3)),
    Implementation("entries", "gpu", entries.logdet, up_to(8), crossover(8)),
    Implementation("cholesky", "any", matrices.logdet),
    *kernels(__name__, "logdet", up_to(16)),
    core_ndim=2,
)

logdet_and_gradient = Operation(
    "logdet_and_gradient",
    reference.with_gradient,
    Implementation(
        "adjugate", "cpu", matrices.by_the_adjugate, lambda a: a.shape[-1] == 2, crossover(2)
    ),
    Implementation("sweep", "cpu", matrices.by_sweeping, up_to(64), crossover(36, older=0)),
    Implementation("solves", "cpu", matrices.by_two_solves),
    Implementation("entries", "gpu", entries.with_gradient, up_to(8), crossover(8)),
    Implementation("product", "gpu", matrices.by_a_product),
    *kernels(__name__, "with_gradient", up_to(16)),
    core_ndim=2,
)
