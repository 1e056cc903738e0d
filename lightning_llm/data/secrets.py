"""Keeping credentials out of messages, logs, saved configs and checkpoints."""

import logging
import re
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from lightning_llm.data.formats import is_data_file

_USER_AND_PASSWORD = re.compile(r"(?<=://)[^/@\s]*:[^/\s]*@|(?<=http://)[^/@\s]+@|(?<=https://)[^/@\s]+@")
# A query has a name and a value, which tells it from the "?" of a glob.
_QUERY = re.compile(r"\?[^\s'\"=/?]+=[^\s'\"]*")
_WEB_QUERY = re.compile(r"(https?://[^\s'\"?]*)\?[^\s'\"]*", re.IGNORECASE)
# The query names that sign a URL on S3, Google, Alibaba and CloudFront. One too many would make two files one.
_SIGNING = r"x-(amz|goog|oss)-.*|signature|\w*access(key)?id|security-token|expires|policy|key-pair-id"
_AZURE_SIGNING = r"sig|s(v|s|rt|p|e|t|pr|ip|r|i|koid|ktid|kt|ke|ks|kv|aoid|uoid|cid|dd|es)"
_ACCESS_TOKENS = r".*(token|secret|signature)|(api|auth)[_-]?key|auth|sign?"
_SECRET_OPTIONS = ("token", "use_auth_token", "api_key")


def redact(text: str) -> str:
    """`text` without the user, password and query of any URL in it."""
    return _QUERY.sub("", _WEB_QUERY.sub(r"\1", _USER_AND_PASSWORD.sub("", text)))


def unsigned(url: str) -> tuple[str, list[tuple[str, str]]]:
    """The parts of a URL that name its file, and so stay the same when it is signed anew."""
    parts = urlsplit(url if url.lower().startswith("http") else "")
    query, signing = parse_qsl(parts.query, keep_blank_values=True), [_SIGNING]
    if "sig" in dict(query):
        signing.append(_AZURE_SIGNING)
    # In a link such as /download?token=..., the token is all that names the file.
    if is_data_file(parts.path.rpartition("/")[2]):
        signing.append(_ACCESS_TOKENS)
    return redact(url), [pair for pair in query if not re.fullmatch("|".join(signing), pair[0], re.IGNORECASE)]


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
