"""A key-value cache for attention, packed into 2 to 4 bits per value, and the quantizers of the TurboQuant paper."""

from turboquant._library import Error, library
from turboquant.cache import Cache
from turboquant.quantizer import Quantizer

__version__: str = library.tq_version().decode()
__all__ = ["Cache", "Error", "Quantizer"]
