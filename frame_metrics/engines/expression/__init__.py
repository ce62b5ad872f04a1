"""The expression engine, which compiles formulas to Polars expressions and to SQL queries.

1. `rewrites` turns a plan's primitives into operations that the target library has natively.
2. `staging` selects the subexpressions to compute first as columns, so that none is repeated.
3. `lowering` translates each node into an expression, through a `Dialect`.

`polars_expressions` and `sql_query` are the two entry points that run these steps.
"""
