"""Reductions over rolling and expanding windows, without rescanning each window.

No floating-point sum is subtracted from another, so an outlier causes no rounding error once it
leaves a window.
"""
