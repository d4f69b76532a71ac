"""Every kind of key, from a seed."""

import jax

import policysample as ps

KINDS = {
    "stream": ps.random.stream,
    "raw": jax.random.PRNGKey,
    **{
        impl: lambda seed, impl=impl: jax.random.key(seed, impl=impl)
        for impl in ("threefry2x32", "philox4x32", "rbg", "unsafe_rbg")
    },
}
