"""huggingface_hub's private names."""

DOWNLOAD_LOGGERS = ("huggingface_hub.file_download", "huggingface_hub.utils._http")
"""The loggers that print a signed URL when a transfer breaks. A filter on their parent would not see their records."""
