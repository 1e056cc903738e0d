import socket
from importlib import import_module

import pytest
from huggingface_hub import HfApi, file_download
from huggingface_hub.utils import http_backoff

from lightning_llm.compat.huggingface_hub import DOWNLOAD_LOGGERS, intercepting_requests


def test_the_code_that_downloads_and_retries_logs_under_the_names_that_are_redacted():
    modules = [import_module(function.__module__) for function in (file_download.http_get, http_backoff)]
    assert {module.logger.name for module in modules} == set(DOWNLOAD_LOGGERS)


def test_a_request_goes_to_the_interceptor():
    def intercept(send, request, **options):
        raise InterruptedError(request.url.path)

    with socket.socket() as own, intercepting_requests(intercept):
        own.bind(("127.0.0.1", 0))
        with pytest.raises(InterruptedError, match="/api/models/owner/name"):
            HfApi(f"http://127.0.0.1:{own.getsockname()[1]}", token=False).model_info("owner/name")
