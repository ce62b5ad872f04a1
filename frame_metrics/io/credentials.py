"""Recognizes connection URLs, and keeps their secrets out of messages."""

import re

PASSWORD_VARIABLE = "FRAME_METRICS_PASSWORD"
MASK = "***"

_URL_PREFIX = re.compile(r"[a-z][a-z0-9+]+://", re.IGNORECASE)
# From the user name to the last "@". A URL that was used as a path has a single slash.
_URL_PASSWORD = re.compile(r"(\w\w:/+[^:/\s]*:).*@", re.DOTALL)
_SECRET_PARAMETER = re.compile(r"([?&]\w*(?:password|pwd|token|secret|key)\w*=)[^&\s]*", re.I)


def is_url(text: str) -> bool:
    return _URL_PREFIX.match(text) is not None


def is_database(text: str) -> bool:
    return is_url(text) or text.lower().endswith(".duckdb")


def mask_urls(text: str) -> str:
    """Mask the password and the secret parameters of any URL in `text`."""
    return _SECRET_PARAMETER.sub(rf"\1{MASK}", _URL_PASSWORD.sub(rf"\1{MASK}@", text))
