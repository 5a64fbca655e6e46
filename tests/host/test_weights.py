"""Running, writing and converting TQ3_1S and TQ4_1S files."""

import json
import os
import re
import resource
import shutil
import signal
import struct
from pathlib import Path

import gguf
import harness
import models
import numpy as np
import pytest
from harness import MODEL, PROJECT, Background, Server, document, largest_move, reports, resident_mib, run, wait_for
from llama import Context, divergence, relative_error

FORK_FILES = PROJECT.parent / "shared/tq-files"
TOKENS = np.random.default_rng(1).integers(3, 128, 100)
TYPE_NAMES = {kind.value: kind.name for kind in gguf.GGMLQuantizationType} | {45: "TQ3_1S", 46: "TQ4_1S"}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def quantize(source, path, *arguments):
    run("quantize", source, path, *arguments)
    return path


def type_fields(data):
    """Each tensor's name and the place of its type, found without reading the keys."""
    found = re.finditer(rb"\0{7}([a-z][\w.]*\.weight)([\1-\4])\0\0\0", data)
    return {match[1].decode(): match.end() + 8 * match[2][0] for match in found}


def types_in(path):
    data = path.read_bytes()
    return {name: TYPE_NAMES[data[place]] for name, place in type_fields(data).items()}


def renumbered(source, path, step):
    data = bytearray(source.read_bytes())
    for place in type_fields(data).values():
        data[place] += step if data[place] >= 45 else 0
    path.write_bytes(data)
    return path


def hosted(path, cache):
    """The model's copy, under names that this process can open."""
    run("llama-bench -p 1 -n 0 -r 1 --no-warmup -m", path, status=None)
    (folder,) = {link.parents[1] for link in cache.glob(f"turboquant/weights/*/*/*/{path.stem}-00002-*")}
    for number, name in enumerate(("keys", "tensors"), 1):
        path.with_name(f"copy-0000{number}-of-00002.gguf").symlink_to(folder / name)
    return path.with_name("copy-00001-of-00002.gguf")


def perplexity(model, text, *flags):
    return harness.perplexity("llama-perplexity -c 256 -b 256 -t 1 -ctk f16 -m", model, "-f", text, *flags)[0]


def check_against_floats(path, cache):
    """Activations are rounded to bytes, as stock rounds them for Q8_0, so that type's error is the measure."""

    def logits(device, model):
        with Context(device, model, 256) as context:
            return np.concatenate(
                [context.feed(piece, len(piece)) for piece in (TOKENS[:77], TOKENS[77:78], TOKENS[78:])]
            )

    def error(found):
        return np.median([relative_error(a, b) for a, b in zip(expected, found, strict=True)])

    for kind in ("f32", "q8_0"):
        run("convert", path, path.with_name(kind), kind)
    expected = logits("", path.with_name("f32"))
    assert error(logits("weights", hosted(path, cache))) < 1.8 * error(logits("", path.with_name("q8_0"))) < 0.5


@pytest.mark.skipif(not FORK_FILES.exists(), reason="the files that the fork wrote are not beside the project")
@pytest.mark.parametrize(
    "name, expected",
    [("dense-tq3_1s", 1579.85), ("dense-tq4_1s", 1544.11), ("moe-tq3_1s", 1910.42), ("moe-tq4_1s", 1556.01)],
)
def test_the_forks_files_give_its_perplexity_under_each_numbering_and_ours_have_their_layout(tmp_path, name, expected):
    for step in (-1, 0, 1):
        model = renumbered(FORK_FILES / f"{name}.gguf", tmp_path / f"{step}.gguf", step)
        assert perplexity(model, FORK_FILES / "words.txt") == pytest.approx(expected, rel=0.02)
    family, kind = name.split("-")
    ours = quantize(FORK_FILES / f"{family}-f16.gguf", tmp_path / "ours.gguf", kind)
    assert ours.stat().st_size == (FORK_FILES / f"{name}.gguf").stat().st_size
    assert types_in(ours) == types_in(FORK_FILES / f"{name}.gguf")


@pytest.mark.parametrize("experts", [0, 4])
@pytest.mark.parametrize("flags", ["TQ3_1S --pure", "tq4_1s --tensor-type ffn_up=tq3_1s --tensor-type attn_v=q4_0"])
def test_products_and_look_ups_match_floats(tmp_path, cache, experts, flags):
    source = models.llama(tmp_path / "f16.gguf", experts=experts, hidden=416)
    check_against_floats(quantize(source, tmp_path / "tq.gguf", flags), cache)


@pytest.mark.parametrize(
    "name",
    [
        "deepseek2-moe",
        "gemma4-dense",
        "qwen35moe-moe",
        "gpt-oss-moe",
        "phi3-dense",
        "kimi-linear-moe",
        "minicpm3-dense",
    ],
)
def test_architectures_that_take_views_of_weights_match_floats(architectures, tmp_path, cache, name):
    source = models.sharpened(architectures / f"{name}.gguf", tmp_path / "f32.gguf")
    check_against_floats(quantize(source, tmp_path / "tq.gguf", "TQ4_1S"), cache)


def test_the_real_model_answers_with_any_cache_in_its_files_size(tmp_path):
    model = quantize(MODEL, tmp_path / "smol-TQ3_1S.gguf", "TQ3_1S")
    before = model.read_bytes()
    for types, packed in (("-ctk turbo3 -ctv turbo3", 1), ("-ctk q8_0 -ctv q8_0", 0)):
        with Server(types, "-c 512", model=model) as server:
            assert "Thursday" in server.complete("Monday, Tuesday, Wednesday,")["content"]
            assert model.stem in server.call("/v1/models")["data"][0]["id"]
            assert len(reports(server.log)) == packed
            assert ("writing a copy" in server.log) == bool(packed)
            maps = Path(f"/proc/{server.process.pid}/smaps").read_text()
            resident = sum(map(int, re.findall(r"/tensors\n(?:.*\n){3}Rss: +(\d+)", maps))) * 1024
            assert 0.9 * len(before) < resident < 1.04 * len(before)
            assert resident_mib(server.process.pid, "RssAnon") < 0.9 * len(before) / 2**20
    assert model.read_bytes() == before


def test_an_importance_matrix_lowers_divergence(tmp_path, texts):
    text = tmp_path / "text"
    text.write_text(document("CONTRIBUTING.md"))
    for form in ("gguf", "dat"):
        run(
            "-c 256 --chunks 2 --output-format",
            form,
            "-m",
            MODEL,
            "-f",
            text,
            "-o",
            tmp_path / f"imatrix.{form}",
            program="llama-imatrix",
        )

    def logits(*flags):
        model = quantize(MODEL, tmp_path / "tq.gguf", "TQ3_1S", *flags) if flags else MODEL
        if flags:
            run("convert", model, tmp_path / "f16.gguf", "f16")
        with Context("", tmp_path / "f16.gguf" if flags else MODEL) as context:
            return context.feed(texts[2][:512], 384)

    reference = logits()
    plain = divergence(reference, logits("0"))
    for form in ("gguf", "dat"):
        assert divergence(reference, logits("--imatrix", tmp_path / f"imatrix.{form}")) < 0.85 * plain


def test_the_copy_is_remade_when_the_model_changes_and_stock_cannot_misread_it(tiny, tmp_path, cache):
    model = quantize(tiny, tmp_path / "model.gguf", "TQ4_1S")
    times = model.stat()

    def launch():
        return run("llama-completion -no-cnv -p a -n 1 -c 256 -m", model).stderr.count("writing a copy")

    assert [launch(), launch()] == [1, 0]
    shutil.copyfile(renumbered(model, tmp_path / "other.gguf", 1), model)
    os.utime(model, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert launch() == 1
    files = [path for path in cache.rglob("*") if not path.is_dir()]
    assert len(files) == 4
    for path in files:
        run("-no-cnv -p a -n 1 -m", path, program="llama-completion", status=1)


def test_llama_bench_a_router_and_size_take_tq_models(tiny, tmp_path, cache):
    model = quantize(tiny, tmp_path / "model.gguf", "TQ4_1S")
    assert json.loads(run("size --json -c 1024 -m", model).stdout)["types"][0]["bytes"] == 1 << 20
    assert not list(cache.glob("turboquant/weights/*"))
    rows = json.loads(run("llama-bench -p 8 -n 0 -r 1 -o json -ctk q8_0,turbo3 -m", Path(f"{tiny},{model}")).stdout)
    assert sorted(row["devices"] for row in rows) == ["none", "turbo3-f16", "turbo3-f16", "weights"]
    (row,) = json.loads(run("llama-bench -p 8 -n 0 -r 1 -o json -ctk f16 -dev none -m", model).stdout)
    assert row["devices"] == "weights"
    (tmp_path / "presets.ini").write_text(f"[tq]\nmodel = {model}\nc = 256\nctk = f16\n")
    with (
        Server("--models-preset", tmp_path / "presets.ini", model=None) as router,
        Server("-c 256 -ctk f16", model=model) as server,
    ):
        assert largest_move(server.top("hello")[0], router.top("hello", model="tq")[0]) < 1e-3


def test_a_split_model_is_read_whole(tiny, tmp_path):
    run("--split-max-tensors 8", tiny, tmp_path / "f16", program="llama-gguf-split")
    whole = quantize(tiny, tmp_path / "whole.gguf", "TQ3_1S")
    assert (
        quantize(tmp_path / "f16-00001-of-00003.gguf", tmp_path / "joined.gguf", "TQ3_1S").read_bytes()
        == whole.read_bytes()
    )
    assert (
        "give the first"
        in run("quantize", tmp_path / "f16-00002-of-00003.gguf", tmp_path / "no.gguf", "TQ3_1S", status=1).stderr
    )
    # Only a later shard has TQ tensors. It is quantized alone, with its count of shards hidden.
    shard, alone = tmp_path / "f16-00002-of-00003.gguf", tmp_path / "alone.gguf"
    alone.write_bytes(shard.read_bytes().replace(b"split.", b"spl1t."))
    shard.write_bytes(quantize(alone, tmp_path / "tq.gguf", "TQ4_1S").read_bytes().replace(b"spl1t.", b"split."))
    text = PROJECT / "Makefile"
    assert 0 < abs(perplexity(tmp_path / "f16-00001-of-00003.gguf", text) / perplexity(tiny, text) - 1) < 0.05


@pytest.mark.parametrize(
    "recipe, edge, up, down",
    [("Config I", 2, "TQ4_1S", "Q4_K"), ("hybrid", 2, "Q4_K", "Q4_K"), ("PREMIUM", 4, "Q5_K", "Q6_K")],
)
def test_a_mixture_covers_experts_and_keeps_the_outer_layers(tmp_path, recipe, edge, up, down):
    source = quantize(models.llama(tmp_path / "f16.gguf", layers=9, experts=2), tmp_path / "q8.gguf", "Q8_0")
    types = types_in(quantize(source, tmp_path / "mixed.gguf", Path(recipe)))
    assert [types[f"blk.{layer}.attn_q.weight"] for layer in range(9)] == ["Q8_0"] * edge + ["TQ4_1S"] * (
        9 - 2 * edge
    ) + ["Q8_0"] * edge
    names = ["blk.4.ffn_up_exps", "blk.4.ffn_down_exps", "blk.4.ffn_gate_inp", "output"]
    assert [types[f"{name}.weight"] for name in names] == [up, down, "F16", "Q8_0"]


def test_a_file_of_tensor_types_is_read_however_it_was_saved(tiny, tmp_path):
    (tmp_path / "types.txt").write_bytes(
        b"\xef\xbb\xbfblk\\.\\d\\.ATTN_Q=TQ4_1S\r\n\r\n# the rest\r\nffn_(?:up|gate) = tq3_1s\tattn_q=q4_0"
    )
    types = types_in(quantize(tiny, tmp_path / "out.gguf", "--tensor-type-file", tmp_path / "types.txt", "Q8_0"))
    assert [types[f"blk.1.{name}.weight"] for name in ("attn_q", "ffn_up", "ffn_down")] == ["TQ4_1S", "TQ3_1S", "Q8_0"]


def test_convert_reports_size_and_error_and_stock_runs_the_result(tiny, tmp_path):
    model, stock = quantize(tiny, tmp_path / "tq.gguf", "TQ4_1S"), tmp_path / "stock.gguf"
    printed = run("convert", model, stock, "q6_K").stdout
    assert re.search(r"size: .* \(\+\d+\.\d%\)", printed)
    assert 1.5 < float(re.search(r"error added: ([\d.]+)%", printed)[1]) < 2.2
    run("-no-cnv -p a -n 1 -c 256 --check-tensors -m", stock, program="llama-completion")
    assert "needs no other file" in run("convert", stock, tmp_path / "again.gguf", "q8_0", status=2).stderr


def test_bad_input_is_named_and_leaves_no_file(tiny, tmp_path):
    good = quantize(tiny, tmp_path / "good.gguf", "TQ3_1S")
    data = good.read_bytes()
    (tmp_path / "cut.gguf").write_bytes(data[:-1000])
    (tmp_path / "text.gguf").write_text("hello")
    (tmp_path / "counts.gguf").write_bytes(data[:8] + struct.pack("<Q", 1 << 60) + data[16:])
    renumbered(good, tmp_path / "foreign.gguf", 5)
    models.llama(tmp_path / "odd.gguf", hidden=100)
    (tmp_path / "link.gguf").symlink_to(good)
    before, out = set(tmp_path.iterdir()), tmp_path / "out.gguf"
    cases = [
        (["convert", tmp_path / "cut.gguf", out, "q8_0"], "cut short"),
        (["llama-server -m", tmp_path / "cut.gguf"], "cut short"),
        (["llama-server -m", tmp_path / "foreign.gguf"], "another fork"),
        (["convert", tmp_path / "text.gguf", out, "q8_0"], "not a GGUF file"),
        (["convert", tmp_path / "counts.gguf", out, "q8_0"], "a length in its header is wrong"),
        (["convert", good, tmp_path / "link.gguf", "q8_0"], "is the input"),
        (["convert", good, out, "q4_k_m"], "use one of"),
        (["quantize", tmp_path / "odd.gguf", out, "tq4_1s"], "needs a multiple of 32"),
        (["quantize", good, out, "tq4_1s"], "--allow-requantize"),
        (["quantize --tensor-type (=q8_0", tiny, out, "tq4_1s"], "not a regular expression"),
        (["quantize --imatrix", good, tiny, out, "tq4_1s"], "no sums"),
        (["quantize", tiny, Path("/proc/out.gguf"), "tq4_1s"], "its disk has 0 free"),
    ]
    for arguments, cause in cases:
        result = run(*arguments, status=None)
        assert result.returncode in (1, 2)
        assert cause in result.stderr
    result = run(
        "quantize",
        tiny,
        out,
        "tq4_1s",
        status=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999)),
    )
    assert "cannot write" in result.stderr
    with Background("quantize", MODEL, out, "tq4_1s 1") as command:
        wait_for(lambda: list(tmp_path.glob("out.gguf.*")))
        command.process.send_signal(signal.SIGINT)
        assert command.process.wait(30) == -signal.SIGINT
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == before
    assert good.read_bytes() == data
