"""The subcommands eval, size and bench."""

import json
import signal
import xml.etree.ElementTree as ElementTree

import pytest
from harness import MODEL, Background, document, reports, run, wait_for


def evaluate(model, *arguments, **options):
    return run("eval -c 512 -m", model, *arguments, **options)


def test_eval_ranks_types_recommends_one_and_plots_them(tmp_path):
    text, plot, scratch = tmp_path / "a text.md", tmp_path / "plot.svg", tmp_path / "scratch"
    text.write_text(document("docs/build.md"))
    scratch.mkdir()
    result = evaluate(MODEL, "--json --types q4_0,turbo3,Turbo2 -f", text, "--plot", plot, env={"TMPDIR": scratch})
    answer = json.loads(result.stdout)
    stock, turbo3, turbo2 = answer["types"]
    assert turbo3["mean_kld"] < min(stock["mean_kld"], turbo2["mean_kld"])
    assert (stock["bits"], answer["recommendation"]) == (4.5, "turbo2" if turbo2["mean_kld"] <= 0.005 else "turbo3")
    assert "run 4 of 4" in result.stderr
    assert "turbo3" in "".join(ElementTree.parse(plot).getroot().itertext())
    assert not list(scratch.iterdir())


def test_eval_reads_a_text_however_it_was_saved(tiny, tmp_path):
    def measure(data):
        (tmp_path / "text").write_bytes(data)
        return json.loads(evaluate(tiny, "--json --types turbo2 -f", tmp_path / "text").stdout)["types"][0]["mean_kld"]

    clean = document("CONTRIBUTING.md").encode()
    assert measure(clean) == measure(b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n")) > 0
    (tmp_path / "text").write_bytes(clean.decode().encode("utf-16"))
    assert "save it as UTF-8" in evaluate(tiny, "-f", tmp_path / "text", status=2).stderr


def test_eval_without_a_text_has_the_model_write_one():
    assert "Use -ctk turbo4 -ctv turbo4" in run("eval -c 256 --types turbo4 -m", MODEL).stdout


def test_eval_reports_a_short_text_and_a_small_disk_before_the_long_run(tiny, tmp_path):
    (tmp_path / "text").write_text("Too short.")
    assert "give a longer text" in evaluate(tiny, "-f", tmp_path / "text", status=2).stderr
    assert "set TMPDIR" in evaluate(MODEL, env={"TMPDIR": "/proc"}, status=1).stderr


def test_eval_removes_its_files_on_ctrl_c(tmp_path):
    text, scratch = tmp_path / "text", tmp_path / "scratch"
    text.write_text(document("docs/build.md"))
    scratch.mkdir()
    with Background("eval -c 4096 -m", MODEL, "-f", text, env={"TMPDIR": scratch}) as command:
        wait_for(lambda: "run 1 of" in command.log)
        assert list(scratch.iterdir())
        command.process.send_signal(signal.SIGINT)
        assert command.process.wait(30) == -signal.SIGINT
    assert not list(scratch.iterdir())


def test_size_finds_the_longest_context_that_fits():
    answer = json.loads(run("size --json --memory 1G -np 1 -m", MODEL).stdout)
    types = {row["type"]: row for row in answer["types"]}
    assert (answer["context"], types["f16"]["bytes"]) == (8192, 180 << 20)
    longest = types["turbo3"]["longest_context"]
    assert longest > 3 * types["f16"]["longest_context"]
    there = json.loads(run(f"size --json -c {longest} -np 1 -m", MODEL).stdout)
    (cache,) = [row["bytes"] for row in there["types"] if row["type"] == "turbo3"]
    assert cache + there["other_bytes"] == pytest.approx(1 << 30, rel=0.02)
    log = run(f"llama-completion -no-cnv -p hi -n 1 -c {longest} -ctk turbo3 -ctv turbo3 -m", MODEL).stderr
    assert reports(log)[0].mib == pytest.approx(cache / 2**20, abs=0.06)


def test_size_refuses_bad_input(tmp_path):
    (tmp_path / "cut.gguf").write_bytes(MODEL.open("rb").read(5000))
    assert "cut short" in run("size -m", tmp_path / "cut.gguf", status=1).stderr
    assert "such as 24G" in run("size --memory 24 -m", MODEL, status=2).stderr


def test_bench_times_every_combination(tmp_path):
    arguments = "bench --json --operations all --head 64,192/128 --kv-heads 1 --depth 1024 --plot"
    rows = json.loads(run(arguments, tmp_path / "plot.svg").stdout)
    assert len({(row["operation"], row["head"]) for row in rows}) == 10
    assert all(row["seconds"] > 0 and row["bandwidth_share"] > 0 for row in rows)
    assert ElementTree.parse(tmp_path / "plot.svg").getroot().tag.endswith("svg")
    assert "multiple of 16" in run("bench --head 72", status=1).stderr


def test_bench_runs_a_model_beside_stock_and_a_peer(tiny):
    rows = json.loads(run("bench --json --depth 256 -r 1 --peer llama-bench -m", tiny).stdout)
    assert [row["cache"] for row in rows] == ["stock f16", "turbo3-turbo3", "peer f16", "peer q8_0", "peer q4_0"]
    assert all(row["decode_tokens_per_second"] > 0 for row in rows)
