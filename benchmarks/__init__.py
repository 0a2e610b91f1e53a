"""Benchmarks of mixed precision. Run `python -m benchmarks` in a checkout."""
