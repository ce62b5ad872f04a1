"""Formula-to-formula rewrites that prepare a plan for Polars or SQL, in the order of use:

1. `primitives` replaces primitives by native operations, using `native_aggregates`.
2. `rolling_guards` protects sums from the rounding error of Polars' rolling windows.
3. `null_masks` turns row filters into nulls.
4. `balancing` reduces the depth of long chains.
"""
