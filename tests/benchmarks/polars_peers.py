"""Every metric as a direct Polars expression, with the options of `tests.catalogue`."""

import math

import polars as pl

ACTUAL = pl.col("y")
PREDICTED = pl.col("p")
LOWER = pl.col("lo")
UPPER = pl.col("hi")

# Means of booleans, which need no conversion of NaN to null.
_FRACTION_METRICS = {"within", "a10", "a20", "a30", "within_absolute", "within_factor"}
_FRACTION_METRICS |= {"calibration", "coverage", "mda", "change_agreement"}
# The margin by which a value on the boundary of a tolerance counts as within it.
_ROUNDING_MARGIN = 9e-16


def build_unguarded_metrics():
    """Return the fastest expressions, for complete time-ordered rows without zeros or constants."""
    return _build_metrics(ACTUAL, PREDICTED, is_guarded=False)


def build_guarded_metrics():
    """Return expressions that agree with frame_metrics on missing values, zeros and constants.

    Infinite values and zero denominators remain unguarded, so these do slightly less work.
    """
    if_complete = pl.when(ACTUAL.is_not_nan() & PREDICTED.is_not_nan())
    metrics = _build_metrics(if_complete.then(ACTUAL), if_complete.then(PREDICTED), is_guarded=True)
    return {
        name: expression if name in _FRACTION_METRICS else expression.replace(math.nan, None)
        for name, expression in metrics.items()
    }


def _pinball_loss(residual, quantile):
    return residual * (quantile - (residual < 0).cast(pl.Float64))


def _tweedie_unit_deviance(y, p):
    """The unit deviance for a power of 1.5."""
    return 4 * (y / p.sqrt() + p.sqrt()) - 8 * y.sqrt()


def _log_factorial(count):
    """Stirling's series for log(Gamma(count + 9)), reduced by the recurrence of Gamma."""
    z = count + 9
    series = (z - 0.5) * z.log() - z + math.log(2 * math.pi) / 2 + 1 / (12 * z) - 1 / (360 * z**3)
    return series - math.prod(count + step for step in range(1, 9)).log()


def _build_metrics(y, p, is_guarded):
    """`y` and `p` may be masked. Where one mask suffices, the other column is used unmasked."""

    def zero_where(condition, value):
        return pl.when(condition).then(0 * y).otherwise(value) if is_guarded else value

    def lag(column):
        return (column.fill_nan(None) if is_guarded else column).shift()

    def null_if_constant(value, *other_columns):
        if not is_guarded:
            return value
        return pl.when(*[column.min() < column.max() for column in (y, *other_columns)]).then(value)

    def zero_if_constant(moment, *columns):
        if not is_guarded:
            return moment
        return moment * pl.all_horizontal(column.min() < column.max() for column in columns)

    def null_if_empty(total):
        return pl.when(count > 0).then(total)

    def fraction_within(tolerance):
        return (absolute_error <= (tolerance + _ROUNDING_MARGIN) * ACTUAL.abs()).mean()

    count = y.count()
    error = PREDICTED - y
    absolute_error = error.abs()
    squared_error = error**2
    squared_log_error = (PREDICTED.log1p() - y.log1p()) ** 2
    relative_error = zero_where(PREDICTED == ACTUAL, error / ACTUAL)
    symmetric_error = absolute_error / (ACTUAL.abs() + PREDICTED.abs())
    mae = absolute_error.mean()
    mse = squared_error.mean()
    mean_overprediction = absolute_error.filter(error > 0).mean()
    mean_underprediction = absolute_error.filter(error <= 0).mean()
    tweedie_deviance = _tweedie_unit_deviance(y, PREDICTED).mean()

    variance = null_if_constant(y.var(ddof=0))
    median = y.median()
    iqr = y.quantile(0.75, "linear") - y.quantile(0.25, "linear")
    r2 = 1 - mse / variance
    correlation = null_if_constant(pl.corr(y, PREDICTED), p)
    covariance = zero_if_constant(pl.cov(y, PREDICTED, ddof=0), y, p)
    std_ratio = p.std() / y.std()
    mean_ratio = p.mean() / y.mean()
    willmott_d = 1 - mse / (((PREDICTED - y.mean()).abs() + (y - y.mean()).abs()) ** 2).mean()
    absolute_covariance = ((y - y.mean()) * (PREDICTED - p.mean())).abs().mean()
    midpoint = (y + PREDICTED) / 2
    js_terms = [
        zero_where(column == 0, column * (column / midpoint).log())
        for column in (ACTUAL, PREDICTED)
    ]

    naive_error = y - lag(ACTUAL)
    naive_mae = naive_error.abs().mean()
    naive_mse = (naive_error**2).mean()

    winkler = (UPPER - LOWER + 10 * ((LOWER - y).clip(0) + (y - UPPER).clip(0))).mean()
    median_loss = _pinball_loss(y - PREDICTED, 0.5).mean()
    multi_quantile_loss = (
        _pinball_loss(y - LOWER, 0.1) + _pinball_loss(-error, 0.5) + _pinball_loss(y - UPPER, 0.9)
    ).mean() / 3

    ratio = pl.when(error == 0).then(1.0).otherwise(PREDICTED / y) if is_guarded else PREDICTED / y
    log_value = (PREDICTED / ratio.median() + ACTUAL).log(2)
    is_within_factor = (PREDICTED / y).is_between(0.5 - _ROUNDING_MARGIN, 2 + 2 * _ROUNDING_MARGIN)
    poisson_term = zero_where(ACTUAL == 0, ACTUAL * (ACTUAL / PREDICTED).log())
    log_likelihood_term = zero_where(ACTUAL == 0, ACTUAL * PREDICTED.log())
    huber_loss = (
        pl.when(absolute_error <= 1).then(squared_error / 2).otherwise(absolute_error - 0.5)
    )

    return {
        "within": fraction_within(0.15),
        "a10": fraction_within(0.1),
        "a20": fraction_within(0.2),
        "a30": fraction_within(0.3),
        "within_absolute": (absolute_error <= 0.15 + _ROUNDING_MARGIN / 2 * ACTUAL.abs()).mean(),
        "within_factor": ((error == 0) | is_within_factor).mean(),
        "mae": mae,
        "mse": mse,
        "rmse": mse.sqrt(),
        "sse": null_if_empty(squared_error.sum()),
        "sae": null_if_empty(absolute_error.sum()),
        "bias": error.mean(),
        "total_bias": null_if_empty(error.sum()),
        "mean_actual": y.mean(),
        "mean_predicted": p.mean(),
        "total_actual": null_if_empty(y.sum()),
        "total_predicted": null_if_empty(p.sum()),
        "actual_to_expected": y.sum() / p.sum(),
        "total_weight": null_if_empty(count.cast(pl.Float64)),
        "medae": absolute_error.median(),
        "max_error": absolute_error.nan_max(),
        "residual_quantile": (y - PREDICTED).quantile(0.8, "linear"),
        "abs_error_quantile": absolute_error.quantile(0.8, "linear"),
        "residual_std": (squared_error.sum() / (count - 3.0)).sqrt(),
        "huber": huber_loss.mean(),
        "pseudo_huber": (squared_error / ((1 + squared_error).sqrt() + 1)).mean(),
        "log_cosh": (absolute_error + (-2 * absolute_error).exp().log1p()).mean() - math.log(2),
        "linex": (error.exp() - error).mean() - 1,
        "error_gini": (
            2 * pl.cov(absolute_error, absolute_error.rank(), ddof=0) / absolute_error.sum()
        ),
        "mape": relative_error.abs().mean(),
        "smape": 2 * zero_where(PREDICTED == ACTUAL, symmetric_error).mean(),
        "wmape": absolute_error.sum() / y.abs().sum(),
        "mpe": relative_error.mean(),
        "pbias": error.sum() / y.sum(),
        "mdape": relative_error.abs().median(),
        "maape": relative_error.abs().arctan().mean(),
        "rmspe": (relative_error**2).mean().sqrt(),
        "msle": squared_log_error.mean(),
        "rmsle": squared_log_error.mean().sqrt(),
        "tweedie_deviance": tweedie_deviance,
        "poisson_deviance": 2 * (poisson_term + error).mean(),
        "gamma_deviance": 2 * ((PREDICTED / y).log() + ACTUAL / PREDICTED - 1).mean(),
        "poisson_log_loss": (p - log_likelihood_term + _log_factorial(ACTUAL)).mean(),
        "cross_entropy": null_if_empty(-zero_where(ACTUAL == 0, y * PREDICTED.log()).sum()),
        "kl_divergence": null_if_empty(
            zero_where(ACTUAL == 0, y * (ACTUAL / PREDICTED).log()).sum()
        ),
        "js_divergence": null_if_empty(sum(js_terms).sum() / 2),
        "r2": r2,
        "adjusted_r2": 1 - (1 - r2) * (count - 1.0) / (count - 3.0),
        "explained_variance": 1 - zero_if_constant(error.var(ddof=0), error) / variance,
        "rrse": (mse / variance).sqrt(),
        "rae": null_if_constant(mae / (y - y.mean()).abs().mean()),
        "nrmse": mse.sqrt() / y.mean().abs(),
        "rpd": zero_if_constant(y.std(), y) / mse.sqrt(),
        "rpiq": iqr / mse.sqrt(),
        "d2_tweedie": null_if_constant(
            1 - tweedie_deviance / _tweedie_unit_deviance(y, y.mean()).mean()
        ),
        "d2_pinball": 1 - _pinball_loss(-error, 0.5).mean() / _pinball_loss(y - median, 0.5).mean(),
        "d2_absolute_error": 1 - mae / (y - median).abs().mean(),
        "overall_index": (r2 + 1 - mse.sqrt() / (y.max() - y.min())) / 2,
        "pearson": correlation,
        "pearson_r2": correlation**2,
        "spearman": pl.corr(y.rank(), p.rank()),
        "deviation_correlation": null_if_constant(
            absolute_covariance / (y.std(ddof=0) * p.std(ddof=0)), p
        ),
        "prediction_covariance": covariance,
        "ccc": 2 * covariance / (y.var(ddof=0) + p.var(ddof=0) + error.mean() ** 2),
        "kge": 1 - ((correlation - 1) ** 2 + (mean_ratio - 1) ** 2 + (std_ratio - 1) ** 2).sqrt(),
        "nse": r2,
        "nnse": 1 / (2 - r2),
        "willmott_d": willmott_d,
        "confidence_index": correlation * willmott_d,
        "iic": (
            correlation
            * pl.min_horizontal(mean_overprediction, mean_underprediction)
            / pl.max_horizontal(mean_overprediction, mean_underprediction)
        ),
        "normalized_gini": pl.cov(y, p.rank()) / pl.cov(y, y.rank()),
        "mase": mae / naive_mae,
        "msse": mse / naive_mse,
        "rmsse": (mse / naive_mse).sqrt(),
        "relative_mae": mae / (LOWER - y).abs().mean(),
        "theil_u2": (
            ((error / lag(ACTUAL)) ** 2).sum() / ((naive_error / lag(ACTUAL)) ** 2).sum()
        ).sqrt(),
        "mda": ((PREDICTED - lag(ACTUAL)).sign() == naive_error.sign()).mean(),
        "change_agreement": ((PREDICTED - lag(PREDICTED)).sign() == naive_error.sign()).mean(),
        "periods_in_stock": null_if_empty(error.cum_sum().sum()),
        "scaled_periods_in_stock": error.cum_sum().sum() / y.mean(),
        "scaled_sae": absolute_error.sum() / y.mean(),
        "pinball": median_loss,
        "scaled_pinball": median_loss / naive_mae,
        "calibration": (y <= PREDICTED).mean(),
        "coverage": y.is_between(LOWER, UPPER).mean(),
        "interval_width": (UPPER - LOWER + 0 * y).mean(),
        "winkler": winkler,
        "scaled_winkler": winkler / naive_mae,
        "multi_quantile_loss": multi_quantile_loss,
        "scaled_multi_quantile_loss": multi_quantile_loss / naive_mae,
        "crps": 2 * multi_quantile_loss,
        "scaled_crps": 2 * multi_quantile_loss / y.abs().mean(),
        "median_ratio": ratio.median(),
        "dispersion": (ratio - ratio.median()).abs().mean() / ratio.median().abs(),
        "prd": ratio.mean() / mean_ratio,
        "prb": pl.cov(log_value, ratio) / ratio.median() / (log_value + 0 * y).var(),
    }
