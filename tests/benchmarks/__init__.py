"""Benchmarks against peer libraries. Each module prints Markdown tables when run with `python -m`.

`BENCHMARK_SCALE` multiplies the sizes of the large inputs. A value such as 0.001 checks that a
benchmark runs; the printed case names still state the full sizes.
"""
