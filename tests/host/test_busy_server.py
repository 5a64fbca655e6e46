"""llama-server with many users: none changes another's answer, and no request spoils those after it."""

import random

import pytest
from harness import Server, document, double_of, largest_move, reports

TURBO3 = "-ctk turbo3 -ctv turbo3"
FILE = {"filename": "slot"}


def random_text(seed, length):
    return random.Random(seed).choices(range(3, 259), k=length)


@pytest.mark.parametrize("flags", ["", "-np 1", "-np 3"])
@pytest.mark.parametrize("variables", [{}, double_of("cuda")], ids=["cpu", "gpu"])
def test_a_request_gets_the_same_bits_whatever_was_served_before(tiny, flags, variables):
    with Server(TURBO3, "-c 6144 -ub 128 --no-cache-prompt", flags, model=tiny, env=variables) as server:

        def answer():
            tokens = server.complete(random_text(0, 700), 24, n_probs=3, ignore_eos=True, id_slot=0)
            return tokens["completion_probabilities"]

        first = answer()
        for turn, length in enumerate(range(1900, 100, -200)):
            server.top(random_text(1 + turn, length), id_slot=0)
        assert answer() == first


def test_a_slot_file_from_stock_changes_no_other_slots_answer(tmp_path):
    flags = "-np 9 -c 4608 --cache-ram 0 --slot-save-path"
    with Server("-ctk f16", flags, tmp_path) as stock:
        tokens = stock.tokens(document("docs/build.md"))
        stock.top(tokens[3000:3260], id_slot=8)
        stock.call("/slots/8?action=save", FILE)
    with Server(TURBO3, flags, tmp_path) as server:
        server.top(server.tokens(" zebra" * 200), id_slot=0)
        server.top(tokens[:260], id_slot=0)
        before, _ = server.top(tokens[:260], id_slot=0)
        for slot in range(1, 8):
            server.top(tokens[300 * slot :][:200], id_slot=slot)
        server.call("/slots/8?action=restore", FILE)
        assert server.top(tokens[:260], id_slot=0) == (before, 1)


@pytest.mark.parametrize("flags", ["", "-kvu"])
def test_many_completions_and_many_restores_are_all_served(tiny, tmp_path, flags):
    sequences = 100
    with Server(TURBO3, flags, f"-np {sequences} -c 102400 --slot-save-path", tmp_path, model=tiny) as server:
        prompt = random_text(0, 700)
        server.top(prompt, id_slot=0)
        before, _ = server.top(prompt, id_slot=0)
        server.call("/slots/0?action=save", FILE)
        assert len(server.complete(random_text(1, 700), 2, n_cmpl=sequences, logit_bias=[[70, 1000]])) == sequences
        for slot in range(sequences):
            server.call(f"/slots/{slot}?action=restore", FILE)
        after, evaluated = server.top(prompt, id_slot=sequences - 1)
        assert evaluated == 1
        assert largest_move(before, after) < 0.05
        assert [report.sequences for report in reports(server.log)] == [sequences]


def test_more_slots_than_the_cache_was_told_of_are_served_and_named(tiny):
    with Server(TURBO3, "-np 16 -kvu -c 8192", model=tiny) as told:
        (whole,) = reports(told.log)
    with Server(TURBO3, "-c 8192", model=tiny, env={"TURBOQUANT_SEQUENCES": 2}) as server:
        assert len(server.complete(random_text(0, 300), 40, n_cmpl=4, logit_bias=[[70, 1000]])) == 4
        (small,) = reports(server.log)
        assert (small.sequences, whole.sequences) == (2, 16)
        assert small.mib < whole.mib
        assert server.log.count("sequences run in a cache made for 2") == 1


def test_a_batch_past_the_limit_fails_alone_and_names_that_limit(tmp_path):
    import models

    model = models.llama(tmp_path / "least.gguf", layers=1, heads=1, kv_heads=1, width=32, hidden=32)
    with Server(TURBO3, "-np 1 -c 33024 -b 33024 -ub 33024", model=model) as server:
        server.call("/completion", {"prompt": random_text(0, 32800), "n_predict": 1}, status=500)
        assert "a batch of 32800 tokens is past the limit of 32768" in server.log
        assert server.top(random_text(1, 300))[1] == 300


@pytest.mark.parametrize(
    "variables, flags, cause",
    [
        ({"DOUBLE_FAIL": "launch:400"}, "-c 1024", "the GPU failed"),
        ({"DOUBLE_MEMORY": 50}, "-c 262144 --no-warmup", "smaller -c"),
    ],
)
def test_a_server_whose_cache_is_lost_exits_with_the_cause(tiny, variables, flags, cause):
    server = Server(TURBO3, "-np 1 -ub 8 --device CUDA0", flags, model=tiny, env=double_of("cuda") | variables)
    with pytest.raises((AssertionError, OSError)), server:
        server.complete(random_text(0, 10), 400, ignore_eos=True)
    assert server.process.returncode == 1
    assert cause in server.log
