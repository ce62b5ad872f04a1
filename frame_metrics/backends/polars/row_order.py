"""Whether a LazyFrame returns its rows in the same order each time that it is read."""

import polars as pl


def has_defined_order(lazy_frame: pl.LazyFrame) -> bool:
    """Return False if a `group_by` or `unique` leaves the row order arbitrary.

    Polars has no public API for a plan but its text, which lists the last operation first. A join
    takes its order from its left input.
    """
    left_plan, _, _ = lazy_frame.explain(optimized=False).partition("RIGHT PLAN ON")
    after_last_sort, _, _ = left_plan.partition("SORT BY")
    return not any(
        f"{operation}[maintain_order: false" in after_last_sort
        for operation in ("AGGREGATE", "UNIQUE")
    )
