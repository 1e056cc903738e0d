"""Keeping credentials out of messages, logs, saved configs and checkpoints."""

import logging
import re
from typing import Any
from urllib.parse import parse_qsl, urlsplit

_USER_AND_PASSWORD = re.compile(r"(?<=://)[^/@\s]*:[^/\s]*@|(?<=http://)[^/@\s]+@|(?<=https://)[^/@\s]+@")
# A query has a name and a value, which tells it from the "?" of a glob.
_QUERY = re.compile(r"\?[^\s'\"=/?]+=[^\s'\"]*")
_SIGNING = re.compile(
    r"x-(amz|goog|oss)-.*|.*(signature|token|key|keyid|secret|accessid)|expires|policy|key-pair-id|auth|sig|s[a-z]{1,4}",
    re.IGNORECASE,
)
_SECRET_OPTIONS = ("token", "use_auth_token")


def redact(text: str) -> str:
    """`text` without the user, password and query of any URL in it."""
    return _QUERY.sub("", _USER_AND_PASSWORD.sub("", text))


def unsigned(url: str) -> tuple[str, list[tuple[str, str]]]:
    """What says which file a URL names: it stays the same when the URL is signed anew."""
    query = parse_qsl(urlsplit(url).query) if url.startswith("http") else []
    return redact(url), [(name, value) for name, value in query if not _SIGNING.fullmatch(name)]


def without_secrets(settings: Any) -> Any:
    """A copy of nested settings that is fit to be stored."""
    if isinstance(settings, dict):
        return {key: without_secrets(value) for key, value in settings.items() if key not in _SECRET_OPTIONS}
    if isinstance(settings, list):
        return [without_secrets(value) for value in settings]
    return redact(settings) if isinstance(settings, str) and re.match(r"[\w+.-]+://", settings) else settings


def redact_log_of(*names: str) -> None:
    """A hub's client logs the signed URL that it was sent to when a transfer breaks."""
    for name in names:
        logging.getLogger(name).addFilter(_redact_record)


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), None
    return True
