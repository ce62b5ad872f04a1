"""The array engine: evaluates a plan on in-memory columns, with NumPy or with JIT kernels.

`context.ExecutionContext` is the entry point. It takes columns (`columns`, `arrow`) and group codes
(`encoding`), and computes mergeable reductions (`scan`), quantiles and ranks (`order_statistics`)
and lags (`time_series`). `dispatch` selects between the NumPy implementation and the one in `jit`.
"""
