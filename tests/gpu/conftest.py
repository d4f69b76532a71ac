import jax

# With no GPU, a program that was compiled for one can be written to the cache but never loaded.
jax.config.update("jax_enable_compilation_cache", False)
