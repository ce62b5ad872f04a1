"""Kernels that LLVM compiles at run time. This package is imported on first use only.

`ir` builds LLVM IR, and `compiler` compiles, caches and calls it. Each other module implements one
algorithm whose NumPy equivalent is in the parent package. Kernels perform no bounds checks.

To read the generated code, set `FRAME_METRICS_DUMP_IR` to a directory. Each kernel is written
there as an `.ll` file when it is compiled.
"""
