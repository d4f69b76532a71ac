"""The log-determinant of positive-definite matrices `[..., n, n]`, alone or with its gradient."""

from policysample._kernels.dispatch import Implementation, Operation
from policysample._kernels.linalg.sizes import crossover, kernels, up_to
from policysample._kernels.logdet import reference, xla

# The log-determinant and the `failure` of `Logdet`.
logdet = Operation(
    "logdet",
    reference.logdet,
    Implementation("fused", "cpu", xla.from_entries, up_to(8), crossover(3)),
    Implementation("entries", "gpu", xla.from_entries, up_to(8), crossover(8)),
    Implementation("cholesky", "any", xla.from_the_factor),
    *kernels(__name__, "logdet", up_to(16)),
    core_ndim=2,
)

logdet_and_gradient = Operation(
    "logdet_and_gradient",
    reference.with_gradient,
    Implementation(
        "adjugate", "cpu", xla.by_the_adjugate, lambda a: a.shape[-1] == 2, crossover(2)
    ),
    Implementation("sweep", "cpu", xla.by_sweeping, up_to(64), crossover(36, older=0)),
    Implementation("solves", "cpu", xla.by_two_solves),
    Implementation("entries", "gpu", xla.by_entries, up_to(8), crossover(8)),
    Implementation("product", "gpu", xla.by_a_product),
    *kernels(__name__, "with_gradient", up_to(16)),
    core_ndim=2,
)
