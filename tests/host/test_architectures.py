"""Every architecture and shape, on random weights."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import models
import numpy as np
import pytest
from harness import THREADS, reports, run
from llama import Context

TOKENS = np.random.default_rng(1).integers(3, 128, 1200)
FAMILIES = {
    "sliding window and softcap": "gemma2-dense",
    "shared layers": "gemma4-dense",
    "sinks": "gpt-oss-moe",
    "ALiBi": "bloom-dense",
    "MLA": "deepseek2-moe",
    "MLA in a hybrid": "kimi-linear-moe",
    "unequal keys and values": "minicpm3-dense",
    "head counts by layer": "openelm-dense",
    "recurrent hybrid and M-RoPE": "qwen35-dense",
    "M-RoPE": "qwen2vl-dense",
    "Mamba hybrid": "jamba-dense",
    "chunked attention": "llama4-moe",
    "partial RoPE": "phi2-dense",
    "norm after RoPE": "hunyuan-dense-dense",
}


def typical_error(reference, logits):
    """The median over tokens, since a tie between experts can change a token wholly."""
    return np.median(np.linalg.norm(logits - reference, axis=-1) / np.linalg.norm(reference, axis=-1))


def errors_of(model, *types):
    def logits(packed):
        with Context(packed, model) as context:
            for first in range(0, 1100, 50):
                context.feed(TOKENS[first : first + 50])
            if context.api.llama_memory_can_shift(context.memory) and context.api.llama_memory_seq_rm(
                context.memory, 0, 500, 520
            ):
                context.api.llama_memory_seq_add(context.memory, 0, 520, -1, -20)
            assert context.restore(context.save())
            return np.concatenate(
                [context.feed(TOKENS[1100:1150], 50), *(context.feed([t]) for t in TOKENS[1150:1170])]
            )

    reference = logits("")
    return [typical_error(reference, logits(packed)) for packed in types]


def check_against_f16(model):
    """A fault in layout or masking would not shrink as bits are added."""
    coarse, fine, finest = errors_of(model, "turbo2", "turbo4", "q8_0")
    assert 0 < finest < 0.5 * fine < 0.5 * 0.6 * coarse
    assert finest < 0.03


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_f16_past_the_window_and_a_shift_and_a_restore(architectures, tmp_path, family):
    check_against_f16(models.sharpened(architectures / f"{FAMILIES[family]}.gguf", tmp_path / "model.gguf"))


def test_a_batch_that_sees_all_of_itself_matches_f16(tiny):
    def logits(packed):
        with Context(packed, tiny, batch=2048) as context:
            context.feed(TOKENS[:1000])
            context.api.llama_set_causal_attn(context.context, False)
            return context.feed(TOKENS[1000:], 200)

    assert 0 < typical_error(logits(""), logits("q8_0")) < 0.02


@pytest.mark.parametrize("size, gqa", [(64, 8), (80, 1), (96, 4), (112, 7), (128, 16), (192, 2), (256, 8), (512, 2)])
def test_a_head_size_matches_f16_and_is_not_padded(tmp_path, capfd, size, gqa):
    check_against_f16(models.llama(tmp_path / "model.gguf", heads=2 * gqa, key_size=size))
    assert reports(capfd.readouterr().err)[0].f16_mib == 2048 * 2 * 2 * 2 * size * 2 / 2**20


@pytest.mark.parametrize(
    "model, options, reason",
    [
        ("llama-dense", {"flash": False}, "without flash attention"),
        ("llama-dense", {"stock": "q8_0"}, "asked for type q8_0"),
        ("grok-moe", {}, "transposed"),
        ("deepseek32-moe", {}, "LIGHTNING_INDEXER"),
        ("minimax-m3-moe", {}, "GET_ROWS"),
        (None, {}, "multiple of 16"),
    ],
)
def test_a_cache_that_cannot_be_packed_stays_right_and_says_why(architectures, tmp_path, capfd, model, options, reason):
    path = architectures / f"{model}.gguf" if model else models.llama(tmp_path / "model.gguf", key_size=72)
    with Context("", path, **options) as stock, Context("turbo4", path, **options) as ours:
        assert typical_error(stock.feed(TOKENS[:700], 64), ours.feed(TOKENS[:700], 64)) < 0.01
    assert re.search(f"cache tensors stay uncompressed .*{reason}", capfd.readouterr().err)


def test_llama_cpps_own_suite_passes_with_as_many_cases_as_in_stock(architectures, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the suite leaves logs in its working folder
    result = run("test-llama-context --models", architectures, "-ctk turbo3 -ctv turbo3 -fa on")
    assert len(re.findall(r"mOK\b", result.stdout)) == 2022
    assert len(reports(result.stderr)) > 1000


def test_size_agrees_with_the_report_line_on_every_architecture(architectures):
    def disagreement(model):
        (predicted,) = [
            t["bytes"]
            for t in json.loads(run("size --json -c 2048 -np 1 -m", model).stdout)["types"]
            if t["type"] == "turbo3"
        ]
        log = run(
            "llama-completion -no-cnv -p a -n 0 -c 2048 -t 1 -ctk turbo3 -ctv turbo3 -m", model, status=None
        ).stderr
        # A report line includes the plain tensors beside its packed ones.
        lines = re.findall(r"(\d+) of (\d+) cache tensors stay uncompressed \(([\d.]+) MiB|cells, ([\d.]+) MiB", log)
        sizes, own_total = [], None
        for count, total, plain, packed in lines:
            own_total = "" if packed else total if own_total == "" and count != total else own_total
            sizes += [float(packed or plain)] if packed or total != own_total else []
        return (
            None
            if abs(sum(sizes) - predicted / 2**20) <= 0.051 * len(sizes)
            else (model.name, predicted / 2**20, sizes)
        )

    with ThreadPoolExecutor(THREADS) as pool:
        assert list(filter(None, pool.map(disagreement, sorted(architectures.iterdir())))) == []
