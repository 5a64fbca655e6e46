"""Clients that keep a server busy. `make soak` runs each test for ten minutes or so."""

import itertools
import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import Server, document, resident_mib
from llama import Context, log_softmax

SECONDS = float(os.environ.get("SOAK_SECONDS", 40))
ROUNDS = 5
SLOT_CELLS = 768


def act(server, tokens, slot, dice):
    first = dice.randrange(0, len(tokens) - 2 * SLOT_CELLS, 512)
    prompt = tokens[first : first + dice.randrange(2, 600)]
    action = dice.choice(["complete", "cancel", "overflow", "shift", "restore"])
    if action == "cancel":
        body = {"prompt": prompt, "n_predict": 500, "ignore_eos": True, "stream": True, "id_slot": slot}
        with server.open("/completion", body) as stream:
            assert stream.readline().startswith(b"data:")
    elif action == "overflow":
        server.call("/completion", {"prompt": tokens[first : first + 2 * SLOT_CELLS], "id_slot": slot}, status=400)
    else:
        prompt = tokens[first : first + SLOT_CELLS - 4] if action == "shift" else prompt
        assert server.complete(prompt, 10, id_slot=slot, ignore_eos=True)["tokens_predicted"] == 10
    if action == "restore":
        for step in ("save", "erase", "restore"):
            server.call(f"/slots/{slot}?action={step}", {"filename": str(slot)})
    return action


def surprise(server, tokens):
    """The mean loss on a few tokens of a text, after a start that is packed by then."""
    total = 0
    for length in range(500, 700, 8):
        best, _ = server.top(tokens[:length], id_slot=0, cache_prompt=length > 500)
        total -= best.get(tokens[length], min(best.values()))
    return total / 25


def test_a_busy_server_has_no_error_flat_memory_and_steady_quality(tmp_path):
    flags = f"-ctk turbo3 -ctv turbo3 -np 4 -c {4 * SLOT_CELLS} -no-kvu --context-shift --cache-ram 0 --slot-save-path"
    with Server(flags, tmp_path) as server, ThreadPoolExecutor(4) as pool:
        tokens = server.tokens(document("docs/build.md"))
        dice = [random.Random(slot) for slot in range(4)]
        actions, memory, losses = Counter(), [], [surprise(server, tokens)]

        def client(slot):
            deadline, done = time.monotonic() + SECONDS / ROUNDS, []
            while time.monotonic() < deadline:
                done.append(act(server, tokens, slot, dice[slot]))
            return done

        for _ in range(ROUNDS):
            actions.update(action for done in pool.map(client, range(4)) for action in done)
            losses.append(surprise(server, tokens))
            memory.append(resident_mib(server.process.pid))
        print(dict(actions), "resident MiB:", [round(m) for m in memory], "loss:", [round(x, 3) for x in losses])
        assert len(actions) == 5
        assert "a batch failed" not in server.log
        assert memory[-1] < memory[1] + 8
        assert max(losses) < losses[0] + 0.05


# ---- Answers, against those of stock llama.cpp ----

CHAT_TOKENS = 448
ENDS = range(280, CHAT_TOKENS, 4)
PROBES = 4


def top_divergence(expected, best):
    """Over the tokens of `best`, and one more for all the rest. `expected` has every token's log-probability."""
    truth, found = np.exp(expected[list(best)]), np.exp(np.array(list(best.values()), np.float64))
    truth, found = (np.append(shares, max(1 - shares.sum(), 1e-6)) for shares in (truth, found))
    return float(abs(truth @ np.log(truth / found)))


def best_of(logits):
    row = log_softmax(logits)[-1]
    return {token: row[token] for token in np.argpartition(-row, 40)[:40]}


@pytest.fixture(scope="module")
def chats(texts):
    """Each has its tokens, stock's answers, and by length the divergences of a cache that has served no other."""
    found = []
    for tokens in (text[first : first + CHAT_TOKENS] for text in texts for first in (0, CHAT_TOKENS)):
        with Context() as stock, Context("turbo3") as ours:
            expected = log_softmax(stock.feed(tokens, CHAT_TOKENS)).astype(np.float32)
            answers = {end: best_of(ours.feed(tokens[ours.length() : end])) for end in ENDS}
        found.append(
            (tokens.tolist(), expected, {end: top_divergence(expected[end - 1], answers[end]) for end in ENDS})
        )
    return found


def converse(server, chat):
    """Takes a chat on by some tokens at a time, and then starts it anew. Yields divergences, with the control's."""
    tokens, expected, alone = chat
    for end in itertools.cycle(ENDS):
        best, _ = server.top(tokens[:end], cache_prompt=end > ENDS[0])
        yield top_divergence(expected[end - 1], best), alone[end]


@pytest.mark.parametrize("slots, flags", [(1, "-np 1"), (4, ""), (16, "-np 16 -kvu"), (128, "-np 128")])
def test_answers_stay_as_near_to_stocks_as_alone_while_the_prompt_cache_overflows(chats, slots, flags):
    clients = min(slots, len(chats))
    turns = int(SECONDS / 40 * 24 / clients)
    flags += f" -ctk turbo3 -ctv turbo3 -c {512 * max(slots, 2)} -ub 64 --cache-ram 40"
    # A wrong row gives a divergence near 1, and the control's worst answer is some fifty times nearer.
    outlier = 5 * max(max(alone.values()) for _, _, alone in chats)
    with Server(flags) as server, ThreadPoolExecutor(clients) as pool:
        talks = [converse(server, chat) for chat in chats]
        dice = [random.Random(number) for number in range(clients)]

        def client(number):
            chosen = dice[number].choices(talks[number::clients], k=turns)
            return [pair for talk in chosen for pair in itertools.islice(talk, PROBES)]

        server.complete(chats[0][0][5:300], 2, n_cmpl=slots)  # so that every slot has held something
        for _ in ("young", "old"):
            found, alone = np.array([pair for pairs in pool.map(client, range(clients)) for pair in pairs]).T
            ratio = (np.sqrt(found).mean() / np.sqrt(alone).mean()) ** 2
            print(f"{slots} slots: {len(found)} answers, worst {found.max():.3f} of {outlier:.3f}, ratio {ratio:.2f}")
            assert found.max() < outlier
            assert ratio < 1.5  # which one more coding of every key would give
        assert "removing oldest entry" in server.log
