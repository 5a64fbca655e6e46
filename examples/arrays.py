"""The quantizers and the cache on NumPy arrays."""

import numpy as np
import turboquant

dice = np.random.default_rng(0)

vectors = dice.standard_normal((1000, 384))
quantizer = turboquant.Quantizer(384, bits=3, kind="inner_product")
codes = quantizer.quantize(vectors)
print("nearest to vector 7:", quantizer.products(vectors[7], codes).argmax())

cache = turboquant.Cache(cells=8192, heads=2, key_size=64, key_type="turbo3", value_type="turbo3")
keys, values = dice.standard_normal((2, 1000, 2, 64))
output = cache.step(keys, values, queries=dice.standard_normal((1000, 8, 64)))
print("attention:", output.shape, f"from {cache.nbytes * 8 / (8192 * 2 * 128):.2f} bits per value")
