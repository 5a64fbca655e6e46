"""Four clients that cancel, overflow, save and restore. `make soak` runs it for ten minutes."""

import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from harness import Server, document, resident_mib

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
        assert "cannot go on" not in server.log
        assert memory[-1] < memory[1] + 8
        assert max(losses) < losses[0] + 0.05
