"""Benchmarks behind `entropy-sampler bench`."""
