"""The real model's predictions, against those with stock llama.cpp's f16 cache."""

import functools
import itertools

import models
import pytest
from harness import MODEL, document, reports, run
from llama import Context, steady_divergence

TOKENS = 1536
MEASURED = 384
LIMITS = {"turbo2": 0.06, "turbo3": 0.012, "turbo4": 0.004, "q8_0": 0.0004, "f16": 0.0004}


@pytest.fixture(scope="module")
def measure(texts):
    @functools.cache
    def logits(packed="", model=MODEL, tokens=TOKENS, **options):
        with Context(packed, model, **options) as context:
            return context.feed(texts[0][:tokens], MEASURED)

    def divergence_of(packed="", model=MODEL, tokens=TOKENS, **options):
        return steady_divergence(logits("", model, tokens), logits.__wrapped__(packed, model, tokens, **options))

    return functools.cache(divergence_of)


def test_error_falls_with_every_half_bit_and_turbo3_beats_stock_q4_0(measure):
    errors = [measure(name) for name in ("turbo2", "turbo2.5", "turbo3", "turbo3.5", "turbo4")]
    assert errors == sorted(errors, reverse=True)
    assert measure("turbo3") < 0.10 * measure(stock="q4_0")  # as the README claims


@pytest.mark.parametrize(
    "pair", [pair for pair in itertools.product(LIMITS, repeat=2) if "turbo" in "".join(pair)], ids="-".join
)
def test_every_pair_with_a_turbo_side_is_right(measure, pair):
    assert 0 < measure("-".join(pair), tokens=768) < max(LIMITS[side] for side in pair)


def test_f16_through_the_plug_in_is_f16(measure):
    assert measure("f16", tokens=768) < 1e-4


def test_the_batch_size_does_not_change_the_result(measure):
    errors = [measure("turbo3", tokens=1000, batch=batch) for batch in (1, 2, 9, 512)]
    assert max(errors) < LIMITS["turbo3"]
    assert max(errors[:3]) < 1.5 * min(errors[:3])
    # A token sees the whole of its own batch precisely.
    assert errors[3] < 1.5 * errors[0]


def test_outlier_channels_and_a_key_bias_cost_little(measure, tmp_path):
    twin = models.with_hard_keys(MODEL, tmp_path / "twin.gguf", pairs=(0, 9, 22), gain=16, bias=256)
    assert measure("turbo3", twin) < 1.5 * measure("turbo3")
    assert measure("q8_0", twin, 768) < measure("", twin, 768, stock="q8_0")


def test_a_stock_type_is_replaced_by_one_at_least_as_accurate(measure):
    for ours, stock in (("q8_0", "q8_0"), ("turbo3-turbo4", "q4_1"), ("turbo4-q8_0", "q5_1")):
        assert measure(ours, tokens=768) < measure(tokens=768, stock=stock)


@pytest.mark.parametrize(
    "start", ["Hi", "3.14159 26535 89793 23846 26433 83279 50288 41971 " * 12], ids=["two tokens", "digits"]
)
def test_an_odd_first_request_costs_nothing_lasting(measure, texts, start):
    with Context() as stock, Context("turbo3") as ours:
        ours.feed([texts[0][0], *ours.tokenize(start)])
        ours.remove(1)
        error = steady_divergence(stock.feed(texts[0][:TOKENS], MEASURED), ours.feed(texts[0][1:TOKENS], MEASURED))
    assert error < 1.3 * measure("turbo3")


def test_a_token_that_is_repeated_many_times_still_leaves_turbo3_well_ahead_of_q4_0(texts):
    def logits(packed="", **options):
        with Context(packed, **options) as context:
            return context.feed([*texts[0][:30], *context.tokenize(" a" * 750), *texts[0][30:230]], 200)

    reference = logits()
    assert steady_divergence(reference, logits("turbo3")) < 0.5 * steady_divergence(reference, logits(stock="q4_0"))


def test_llama_perplexity_runs_packed_within_the_budget(tmp_path):
    text = tmp_path / "text"
    text.write_text(document("docs/build.md"))
    common = ["llama-perplexity -c 1024 --chunks 1 -ub 64 -m", MODEL, "--kl-divergence-base", tmp_path / "logits"]
    assert not reports(run(*common, "-f", text, "-ctk f16").stderr)
    result = run(*common, "--kl-divergence -ctk turbo3 -ctv turbo3")
    assert 1e-4 < float(result.stdout.split("Mean    KLD:")[1].split()[0]) < LIMITS["turbo3"]
    assert {(report.keys, report.values) for report in reports(result.stderr)} == {("turbo3", "turbo3")}
