"""Rankings of several models, and the model confidence set. See docs/ranking.md.

shared_rows      each pair's scores on the rows that both models predicted
moments          cross-products of the models' influence values, and contrasts of two models
pair_variance    the variance of every contrast, for independent or dependent rows
pair_tests       the paired test of every pair, and the interval of its ratio
confidence_set   the model confidence set
standings        ranks and relative skill, and the `Ranking` of models on rows
tasks            the `Ranking` of models over tasks: win rates, mean ranks and skill scores
tables           the results of `rank_models` and `rank_scores`
"""
