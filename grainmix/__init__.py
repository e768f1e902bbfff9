"""Weighted dataset mixtures that can change mid-run without losing or repeating a token."""

import lazy_loader

# __init__.pyi lists the names. They load on first use, as Grain and Orbax take seconds to import.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
