"""Timings of syco beside its peers. `python -m benchmarks` runs them."""
