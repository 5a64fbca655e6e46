"""llama-server with its defaults, on the real model."""

import base64
import random
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import MODEL, MODELS, Server, document, largest_move, reports, resident_mib, wait_for

TURBO3 = "-ctk turbo3 -ctv turbo3"
NAMES = ["Alice", "Boris", "Carmen", "Dmitri"]


def with_facts(text, facts):
    """Spreads sentences through the first two thirds of a text, so that all are packed by its end."""
    piece = len(text) * 2 // 3 // len(facts)
    parts = [f"{text[i * piece : (i + 1) * piece]}\n\n{fact}\n\n" for i, fact in enumerate(facts)]
    return "".join(parts) + text[len(facts) * piece :]


def test_four_concurrent_chats_are_each_answered_as_alone():
    cities = ["Lisbon", "Nairobi", "Toronto", "Helsinki"]
    prompts = [
        with_facts(document("CONTRIBUTING.md")[2000 * i : 2000 * i + 2400], [f"{name} lives in {city}."])
        + f"\n\nIn which city does {name} live?"
        for i, (name, city) in enumerate(zip(NAMES, cities, strict=False))
    ]
    with Server(TURBO3, "-c 8192") as server, ThreadPoolExecutor(4) as pool:
        assert len(server.call("/slots")) == 4

        def ask(prompt):
            return server.chat(prompt, cache_prompt=False)

        alone = [ask(prompt) for prompt in prompts]
        for answers in (alone, pool.map(ask, prompts)):
            assert [city in answer for city, answer in zip(cities, answers, strict=True)] == [True] * 4


def test_turbo3_finds_as_many_needles_as_f16_after_a_request_of_another_kind():
    things = ["password of the vault", "number of the locker", "year of the treaty", "price of the violin"]
    things += ["height of the tower", "length of the bridge", "weight of the whale", "population of the island"]
    needles = dict(zip(things, random.Random(1).sample(range(1000, 10000), len(things)), strict=True))
    haystack = with_facts(
        document("docs/build.md")[:12000], [f"The {thing} is {code}." for thing, code in needles.items()]
    )

    def found(types):
        with Server(types, "-c 8192") as server:
            server.complete(" ".join(str(7**i) for i in range(30)))
            return sum(
                str(code) in server.complete(f"{haystack}\n\nThe {thing} is", 5)["content"]
                for thing, code in needles.items()
            )

    counts = found(TURBO3), found("-ctk f16")
    print("needles found:", counts)
    assert counts[0] >= counts[1] >= 6


def test_resident_memory_falls_by_what_the_report_claims(tmp_path):
    import models

    model = models.llama(tmp_path / "deep.gguf", layers=16, heads=4, kv_heads=4, width=32)

    def peak(types):
        with Server(types, "-c 8192 -np 1 -ub 128 --cache-ram 0", model=model) as server:
            server.complete([5 + i * i % 200 for i in range(8180)], 4)
            return resident_mib(server.process.pid, "VmHWM"), reports(server.log)

    packed, (report,) = peak(TURBO3)
    saved = peak("-ctk f16")[0] - packed
    assert (report.f16_mib - saved) / report.f16_mib * 16 < report.bits + 0.3


def test_a_slot_file_survives_twenty_rounds_and_loads_in_stock(tmp_path):
    file = {"filename": "slot"}
    with Server("-ctk turbo2 -ctv turbo2 -c 4096 --slot-save-path", tmp_path) as server:
        prompt = server.tokens(document("docs/build.md"))[:900]
        server.top(prompt, id_slot=0)
        before, _ = server.top(prompt, id_slot=0)
        for turn in range(20):
            server.call("/slots/0?action=save", file)
            server.call("/slots/0?action=erase", {})
            server.complete(document("CONTRIBUTING.md")[500 * turn :][:700], 1, id_slot=1)
            server.call("/slots/0?action=restore", file)
            after, evaluated = server.top(prompt, id_slot=0)
            assert evaluated == 1
            assert largest_move(before, after) < 0.1
    with Server("-ctk f16 -c 4096 --slot-save-path", tmp_path) as stock:
        stock.call("/slots/0?action=restore", file)
        after, evaluated = stock.top(prompt, id_slot=0)
        assert evaluated == 1
        assert largest_move(before, after) < 0.2


def test_a_damaged_slot_file_is_refused_and_the_server_goes_on(tmp_path):
    with Server(TURBO3, "-c 2048 --slot-save-path", tmp_path) as server:
        prompt = server.tokens(document("docs/build.md"))[:500]
        before, _ = server.top(prompt, id_slot=0)
        server.call("/slots/0?action=save", {"filename": "slot"})
        whole = (tmp_path / "slot").read_bytes()
        # A wrong type in the last layer's values. llama.cpp itself aborts on a file that is merely cut short.
        place = whole.rindex(struct.pack("<iQ", 1, 384))
        (tmp_path / "damaged").write_bytes(whole[:place] + b"\xff" + whole[place + 1 :])
        server.call("/slots/0?action=restore", {"filename": "damaged"}, status=400)
        assert largest_move(before, server.top(prompt, id_slot=0)[0]) < 0.3


@pytest.mark.parametrize("field", ["cache_key", "session_id"])
def test_two_interleaved_conversations_keep_their_prefixes(field):
    with Server(TURBO3, "-c 4096") as server:
        assert "--cache-ram" in server.log
        histories = [server.tokens(document(name)) for name in ("docs/build.md", "grammars/README.md")]
        for turn in range(3):
            for key, history in enumerate(histories):
                _, evaluated = server.top(history[: 400 + 50 * turn], **{field: f"conversation {key}"})
                assert evaluated == (50 if turn else 400)


@pytest.mark.parametrize("keys", ["turbo3", "q8_0", "f16"])
def test_generation_goes_on_past_the_context(keys):
    with Server(f"-ctk {keys} -ctv turbo4 -c 512 -np 1 --context-shift") as server:
        answer = server.complete(
            document("CONTRIBUTING.md")[:1500], 700, ignore_eos=True, return_tokens=True, repeat_penalty=1.2
        )
        assert answer["truncated"]
        assert len(answer["tokens"]) == 700
        assert len({word for word in answer["content"][-500:].split() if word.isalpha()}) > 25


def test_cache_reuse_moves_packed_chunks():
    def after_dropping_the_middle(types):
        with Server(types, "-c 2048 -np 1 --cache-reuse 64") as server:
            tokens = server.tokens(document("docs/build.md"))
            server.top(tokens[:1000])
            return server.top(tokens[:100] + tokens[400:1010])

    (expected, _), (found, evaluated) = map(after_dropping_the_middle, ("-ctk f16", "-ctk turbo4 -ctv turbo4"))
    assert evaluated < 20
    assert largest_move(expected, found) < 0.25


def test_a_server_sleeps_and_wakes_packed():
    with Server(TURBO3, "-c 1024 --sleep-idle-seconds 1") as server:
        prompt = document("docs/build.md")[:1500]
        before, _ = server.top(prompt)
        wait_for(lambda: server.call("/props")["is_sleeping"])
        assert largest_move(before, server.top(prompt)[0]) < 0.01
        assert len(reports(server.log)) == 2


def test_embeddings_match_f16():
    def embed(types):
        with Server(types, "--embeddings --pooling last -c 1024 -ub 128 -np 1") as server:
            return np.array(
                server.call("/v1/embeddings", {"input": document("docs/build.md")[:2500]})["data"][0]["embedding"]
            )

    assert 0.995 < embed("-ctk f16") @ embed(TURBO3) < 0.9999999


def plain_picture(colour):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 64, 64, 8, 2, 0, 0, 0))
    png = (
        b"\x89PNG\r\n\x1a\n"
        + header
        + chunk(b"IDAT", zlib.compress((b"\0" + bytes(colour) * 64) * 64))
        + chunk(b"IEND", b"")
    )
    return {"type": "image_url", "image_url": {"url": "data:image/png;base64," + base64.b64encode(png).decode()}}


def test_a_vision_model_reads_a_picture_that_has_been_packed():
    name = "SmolVLM-256M-Instruct.gguf"
    question = {"type": "text", "text": "Take your time. " * 80 + "What colour is the picture?"}
    with Server(TURBO3, "-c 2048 --mmproj", MODELS / f"mmproj-{name}", model=MODELS / name) as server:
        assert "blue" in server.chat([plain_picture((0, 0, 255)), question]).lower()
        assert len(reports(server.log)) == 1


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_router_gives_each_model_the_types_of_its_preset(tiny, tmp_path, line_end):
    presets = tmp_path / "my presets.ini"
    sections = {
        "small": "ctk = Turbo2 ; the least\n\ncache-type-v=turbo2",
        "usual": "",
        "stock": "ctk = q8_0\nctv = q8_0",
    }
    text = "version = 1\n\n[*]\nc = 512\n" + "".join(
        f"\n[{name}]\nmodel = {tiny}\n{lines}\n" for name, lines in sections.items()
    )
    presets.write_bytes(text.replace("\n", line_end).encode())
    with Server("--models-preset", presets, model=None, env={"XDG_CACHE_HOME": tmp_path}) as router:
        for name in sections:
            assert router.complete("hello", model=name, ignore_eos=True)["tokens_predicted"] == 8
        assert [report.keys for report in reports(router.log)] == ["turbo2", "turbo4"]
    assert presets.read_bytes() == text.replace("\n", line_end).encode()


def test_a_router_passes_its_types_to_a_folder_of_models(tmp_path):
    (tmp_path / "smol.gguf").symlink_to(MODEL)
    with Server(TURBO3, "-c 512 --models-dir", tmp_path, model=None) as router:
        assert "Paris" in router.chat("What is the capital of France?", model="smol")
        assert [report.keys for report in reports(router.log)] == ["turbo3"]
