"""policysample beside the fastest plain JAX. Run `python -m benchmarks --help`."""
