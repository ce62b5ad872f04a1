"""Gives each label one spelling in all the files of a run."""

from collections import defaultdict

import polars as pl

from frame_metrics.errors import format_value

_MIN_LABELS_TO_DEDUPLICATE = 1 << 20


def normalize_text(text: pl.Expr) -> pl.Expr:
    """Strip outer whitespace and convert to Unicode NFC. Blank text becomes null."""
    stripped = text.str.strip_chars().str.normalize("NFC")
    return pl.when(stripped != "").then(stripped)


class LabelRegistry:
    """Collects the distinct labels of each column, and applies `--label-case` to them."""

    def __init__(self, case_policy: str | None) -> None:
        self._case_policy = case_policy
        self._labels: defaultdict[str, list[pl.Series]] = defaultdict(list)

    def add_labels(self, name: str, labels: pl.Series) -> None:
        """Record normalized `labels` of column `name`."""
        if self._case_policy == "keep":
            return
        parts = self._labels[name]
        parts.append(labels)
        if sum(map(len, parts)) > 2 * len(parts[0]) + _MIN_LABELS_TO_DEDUPLICATE:
            self._deduplicate(name)

    def unify_case(self, name: str, text: pl.Expr) -> pl.Expr:
        """Replace each label with its first recorded spelling, or raise without a case policy."""
        if name not in self._labels:
            return text
        label = pl.col("label")
        # NFKC folds full-width letters, and the round trip folds ß, whose upper case is SS.
        folded = label.str.normalize("NFKC").str.to_uppercase().str.to_lowercase()
        folded = folded.str.strip_suffix(".")
        spellings = pl.DataFrame({"label": self._deduplicate(name)})
        spellings = spellings.with_columns(first=label.first().over(folded))
        variants = spellings.filter(label != pl.col("first"))
        if variants.is_empty():
            return text
        if self._case_policy is None:
            variant, first = map(format_value, variants.row(0))
            raise ValueError(
                f"the labels {first} and {variant} in column {name!r} differ only in letter case, "
                "character form or a final period; set --label-case to merge or keep"
            )
        return text.replace(variants["label"], variants["first"])

    def _deduplicate(self, name: str) -> pl.Series:
        labels = pl.concat(self._labels[name]).drop_nulls().unique(maintain_order=True)
        self._labels[name] = [labels]
        return labels
