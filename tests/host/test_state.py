"""Sequences, shifts, saves and restores, on the real model."""

import numpy as np
import pytest
from llama import Context, divergence, log_softmax, steady_divergence


def largest_move(before, after):
    """Among each position's five best log-probabilities."""
    best = np.argsort(-before, axis=-1)[:, :5]
    return np.abs(np.take_along_axis(log_softmax(before) - log_softmax(after), best, -1)).max()


@pytest.fixture(scope="module")
def solo_runs(texts):
    runs = []
    for sequence, text in enumerate(texts):
        tokens = text[: 1280 - 128 * sequence]
        with Context() as stock, Context("turbo3", cells=8192, batch=16) as ours:
            reference = stock.feed(tokens, 768)
            alone = ours.feed(tokens, 768)
            runs.append((tokens, reference, steady_divergence(reference, alone)))
    return runs


@pytest.mark.parametrize("unified", [True, False])
def test_four_interleaved_sequences_are_as_accurate_as_alone(solo_runs, unified):
    logits = [[] for _ in solo_runs]
    with Context("turbo3", cells=8192, sequences=4, unified=unified) as ours:
        for first in range(0, 1280, 16):
            running = {s: tokens[first : first + 16] for s, (tokens, *_) in enumerate(solo_runs) if first < len(tokens)}
            step = ours.feed_together(running, 16 * len(running))
            for place, sequence in enumerate(running):
                logits[sequence] = [*logits[sequence][-47:], step[place :: len(running)].copy()]
    for sequence, (_, reference, alone) in enumerate(solo_runs):
        assert steady_divergence(reference, np.concatenate(logits[sequence])) < 1.3 * alone


@pytest.mark.parametrize("unified", [True, False])
def test_a_copy_goes_its_own_way_and_outlives_its_source(texts, unified):
    def continue_a_copy(packed):
        with Context(packed, sequences=2, unified=unified) as context:
            context.feed(texts[0][:600])
            context.copy(0, 1)
            context.feed(texts[3][:300])
            context.remove()
            return context.feed(texts[0][600:900], 256, sequence=1)

    assert divergence(continue_a_copy(""), continue_a_copy("turbo4")) < 0.003


def test_fifty_shifts_cost_no_more_than_one(texts):
    def after_cuts(packed, cuts, move=True):
        with Context(packed) as context:
            context.feed(texts[0][:1400])
            for _ in range(cuts):
                (context.cut if move else context.remove)(4, 4 + 400 // cuts)
                context.probe(texts[0][1400:1401])  # llama.cpp shifts when it next decodes
            return context.feed(texts[0][1400:1700], 300)

    reference = after_cuts("", 1)
    once = steady_divergence(reference, after_cuts("turbo2", 1))
    assert steady_divergence(reference, after_cuts("turbo2", 50)) < 1.2 * once
    with Context("turbo2") as unshifted, Context() as stock:
        tokens = [*texts[0][:4], *texts[0][404:1700]]
        assert once < 1.5 * steady_divergence(stock.feed(tokens, 300), unshifted.feed(tokens, 300))


def test_a_shift_matches_stock_and_a_skipped_one_does_not(texts):
    def after_cut(packed, move=True):
        with Context(packed) as context:
            context.feed(texts[1][:900])
            (context.cut if move else context.remove)(300, 800)
            return context.feed(texts[1][900:964], 64)

    reference = after_cut("")
    assert (
        divergence(reference, after_cut("turbo4"))
        < 0.002
        < 0.01
        < divergence(reference, after_cut("turbo4", move=False))
    )


def test_twenty_saves_and_restores_do_not_drift(texts):
    with Context("turbo2", sequences=2) as ours:
        ours.feed(texts[0][:900])
        before, first_state = ours.probe(texts[0][900:901]), ours.save()
        for turn in range(20):
            state = ours.save()
            ours.remove()
            ours.remove(sequence=1)
            ours.feed(texts[1 + turn % 3][: 200 + 7 * turn], sequence=1)
            assert ours.restore(state)
        assert np.mean(np.frombuffer(ours.save(), np.uint8) != np.frombuffer(first_state, np.uint8)) < 1e-3
        assert largest_move(before, ours.probe(texts[0][900:901])) < 0.1


def test_restores_in_new_contexts_add_no_error_even_after_a_shift(texts):
    def logits(packed, restores):
        context = Context(packed)
        context.feed(texts[0][:900])
        context.cut(4, 200)
        context.feed(texts[0][900:901])
        for _ in range(restores):
            with context:
                state = context.save()
            context = Context(packed)
            assert context.restore(state)
        with context:
            return context.feed(texts[0][901:1101], 200)

    reference = logits("", 0)
    assert steady_divergence(reference, logits("turbo3", 12)) < 1.2 * steady_divergence(reference, logits("turbo3", 0))


@pytest.mark.parametrize(
    "source, target", [("", "turbo3"), ("turbo3", ""), ("turbo3", "turbo3"), ("turbo4", "q8_0-turbo3")]
)
def test_a_state_loads_in_stock_and_in_other_types_and_contexts(texts, source, target):
    with Context() as stock, Context(source) as writer, Context(target) as reader:
        reference = stock.feed(texts[0][:1100], 200)
        writer.feed(texts[0][:900])
        assert reader.restore(writer.save())
        assert divergence(reference, reader.feed(texts[0][900:1100], 200)) < 0.02


def test_a_cut_state_is_refused_and_leaves_a_cache_that_works(texts):
    with Context("turbo3", sequences=2) as ours:
        ours.feed(texts[1][:400], sequence=1)
        ours.feed(texts[0][:500])
        ours.probe(texts[1][400:408], sequence=1)
        bystander, own = ours.probe(texts[1][400:408], sequence=1), ours.probe(texts[0][500:508])
        state = ours.save()
        for share in (0.001, 0.3, 0.7, 0.9999):
            assert not ours.restore(state[: int(share * len(state))])
            assert divergence(bystander, ours.probe(texts[1][400:408], sequence=1)) < 5e-4
        ours.remove()
        ours.feed(texts[0][:500])
        assert divergence(own, ours.probe(texts[0][500:508])) < 0.02
