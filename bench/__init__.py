"""Benchmarks. Each prints ratios taken in one run: `python -m bench.NAME --help`."""
