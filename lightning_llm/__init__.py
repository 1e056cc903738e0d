"""Train language and speech models on the stock Lightning Trainer, straight from raw files."""

import lazy_loader

# `__init__.pyi` lists the names. Each is imported on first use: Lightning takes seconds to load, and much needs none.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
