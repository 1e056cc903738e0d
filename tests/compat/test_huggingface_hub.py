from importlib import import_module

from huggingface_hub import file_download
from huggingface_hub.utils import http_backoff

from lightning_llm.compat.huggingface_hub import DOWNLOAD_LOGGERS


def test_the_code_that_downloads_and_retries_logs_under_the_names_that_are_redacted():
    modules = [import_module(function.__module__) for function in (file_download.http_get, http_backoff)]
    assert {module.logger.name for module in modules} == set(DOWNLOAD_LOGGERS)
