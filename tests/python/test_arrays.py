"""The installed Python package. tests/system/test_packages.py runs these in a new environment."""

import copy

import numpy as np
import pytest
from turboquant import Cache, Error, Quantizer

DICE = np.random.default_rng(1)
KEYS, VALUES = DICE.standard_normal((2, 700, 2, 64))
QUERIES = DICE.standard_normal((700, 6, 64))


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def true_attention():
    scores = np.einsum("thd,shd->hts", QUERIES, KEYS.repeat(3, axis=1)) / 8 + np.triu(np.full((700, 700), -np.inf), 1)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.einsum("hts,shd->thd", weights / weights.sum(axis=-1, keepdims=True), VALUES.repeat(3, axis=1))


@pytest.mark.parametrize("kind, limit", [("turbo2", 0.45), ("Turbo4", 0.12), ("q8_0", 0.02)])
@pytest.mark.parametrize("threads", [1, 3])
def test_a_cache_attends_causally(kind, limit, threads):
    cache = Cache(1024, 2, 64, key_type=kind, value_type=kind, threads=threads)
    output = np.concatenate(
        [cache.step(KEYS[part], VALUES[part], QUERIES[part]) for part in np.s_[:1, 1:1, 1:699, 699:]]
    )
    assert len(cache) == 700
    assert limit / 10 < relative_error(output[600:], true_attention()[600:]) < limit


def test_a_cache_is_saved_loaded_and_rolled_back():
    cache = Cache(700, 2, 64)
    cache.step(KEYS[:699], VALUES[:699], QUERIES[:699])
    saved = cache.save()
    before = cache.step(KEYS[699:], VALUES[699:], QUERIES[699:])
    with pytest.raises(ValueError, match="do not fit"):
        cache.step(KEYS[:1], VALUES[:1], QUERIES[:1])
    cache.truncate(0)
    cache.step(VALUES[:300], KEYS[:300], QUERIES[:300])
    cache.load(*saved)
    assert relative_error(cache.step(KEYS[699:], VALUES[699:], QUERIES[699:]), before) < 0.02


@pytest.mark.parametrize("bits, error", [(1, 0.3634), (2, 0.1175), (3, 0.0345), (4, 0.0095)])
def test_the_quantizers_reach_the_papers_error(bits, error):
    vectors = DICE.standard_normal((100, 500)).T  # not contiguous
    quantizer = Quantizer(100, bits, seed=2**63)
    codes = quantizer.quantize(vectors)
    decoded = quantizer.dequantize(codes)
    assert relative_error(decoded, vectors) ** 2 == pytest.approx(error, rel=0.1)
    assert quantizer.products(vectors[0], codes) == pytest.approx(decoded @ vectors[0], abs=1e-2)


@pytest.mark.parametrize(
    "mistake, kind",
    [
        (lambda: Cache(2**32 + 5, 1, 64), ValueError),
        (lambda: Cache(8, 1, 72), ValueError),
        (lambda: Cache(8.0, 1, 64), TypeError),
        (lambda: Cache(8, 1, 64, key_type="turbo9"), ValueError),
        (lambda: Cache(8, 1, 64, key_type=3), TypeError),
        (lambda: Cache(8, 1, 64, rope_size=3), ValueError),
        (lambda: Cache(8, 1, 64, engine="abacus"), Error),
        (lambda: Cache(800, 2, 64).step(KEYS, VALUES[1:], QUERIES), ValueError),
        (lambda: Cache(800, 2, 64).step(KEYS, VALUES, QUERIES[:, :5]), ValueError),
        (lambda: Cache(800, 2, 64).step(KEYS, VALUES, QUERIES[:, :0]), ValueError),
        (lambda: Cache(800, 2, 64).step(KEYS.astype(int), VALUES, QUERIES), TypeError),
        (lambda: Cache(800, 2, 64).step(None, VALUES, QUERIES), TypeError),
        (lambda: Cache(800, 2, 64).load(KEYS[0], VALUES[0]), ValueError),
        (lambda: Cache(800, 2, 64).truncate(1), ValueError),
        (lambda: Quantizer(64, 5), ValueError),
        (lambda: Quantizer(64, 3, kind="other"), ValueError),
        (lambda: Quantizer(64, 3).quantize(np.zeros((2, 63))), ValueError),
        (lambda: Quantizer(64, 3).quantize(np.full((2, 64), np.nan)), ValueError),
        (lambda: Quantizer(64, 3).dequantize(np.zeros((2, 3), np.uint8)), ValueError),
        (lambda: Quantizer(64, 3).dequantize(np.zeros((2, 28))), TypeError),
        (lambda: copy.deepcopy(Quantizer(64, 3)), TypeError),
    ],
)
def test_a_mistake_raises(mistake, kind):
    with pytest.raises(kind):
        mistake()
