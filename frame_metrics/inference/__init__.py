"""Statistical inference on scores: standard errors, intervals, tests and the weak-segment search.

docs/uncertainty.md describes the methods and their measured coverage. A constant that is marked
"chosen by simulation" was tuned with `python -m tests.benchmarks.coverage`.

From rows to a standard error:

    confidence             the confidence level and the dependence structure of the rows
    estimands              the values that need a standard error
    independent_variance   the variance for independent rows, from influence functions
    jackknife              jackknife influence values of clusters and time blocks
    time_blocks            time blocks and the equal-weighted cosine variance estimator
    dependent_variance     one-way and two-way cluster-robust variance from those influence values
    cross_validation       the Nadeau-Bengio correction for folds
    repeat_detection       the repeats of a cross-validation, from tied actuals
    order_statistics       distribution-free confidence bounds for quantiles
    estimates              the choice of estimator for each segment; the result is an `Estimate`

From an `Estimate` to a conclusion:

    intervals              confidence intervals
    comparison             paired tests between models, and Holm's correction
    ranking                ranks, relative skill and the model confidence set
    complement             tests of a segment against all other rows
    weak_segments          the search for conditions under which a model is worse
    control_limits         the limits within which a period's score is consistent with its history
"""
