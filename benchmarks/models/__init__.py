"""The models that the benchmarks time."""
