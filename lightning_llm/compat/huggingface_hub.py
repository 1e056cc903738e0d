"""huggingface_hub's private names, and a patch of its HTTP client."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest.mock import patch

from huggingface_hub import get_session

DOWNLOAD_LOGGERS = ("huggingface_hub.file_download", "huggingface_hub.utils._http")
"""The loggers that print a signed URL when a transfer breaks. A filter on their parent would not see their records."""


def intercepting_requests(intercept: Callable[..., Any]) -> AbstractContextManager[object]:
    """Within the block, each request to the Hub goes to `intercept(send, request, **options)`."""
    client = get_session()
    return patch.object(client, "send", partial(intercept, partial(type(client).send, client)))
