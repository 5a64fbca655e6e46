"""Drafts of every kind, on a packed cache."""

import models
import numpy as np
import pytest
from harness import BUILD, MODEL, Server, document, reports, run
from llama import Context, steady_divergence


def speculate(server, prompts, count=48):
    answers = [server.complete(prompt, count, ignore_eos=True, return_tokens=True) for prompt in prompts]
    drafted = sum(answer["timings"].get("draft_n", 0) for answer in answers)
    accepted = sum(answer["timings"].get("draft_n_accepted", 0) for answer in answers)
    assert drafted > 0
    return accepted / drafted, [answer["tokens"] for answer in answers]


def quoting_prompts():
    """Each starts to repeat a passage that lies in the packed part of the cache."""
    text = document("CONTRIBUTING.md")
    return [f"{text[first : first + 1800]}\n\nOnce more:\n\n{text[first : first + 300]}" for first in (0, 3000, 6000)]


@pytest.fixture(scope="module")
def draft_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("draft") / "draft.gguf"
    run(MODEL, path, "Q4_0", program="llama-quantize")
    return path


def test_greedy_acceptance_is_within_three_points_of_f16s(draft_model, texts):
    """On given tokens, since texts that part ways have acceptances of their own."""

    def acceptance(packed):
        with Context(packed) as target, Context(packed, draft_model) as draft:
            return np.mean(
                target.feed(texts[1][:1500], 1200).argmax(-1) == draft.feed(texts[1][:1500], 1200).argmax(-1)
            )

    assert acceptance("turbo3") > acceptance("") - 0.03 > 0.5


def test_rejected_drafts_cost_no_accuracy(texts):
    """The control keeps one token of each draft, as a cache would that failed to forget it."""

    def logits(packed, draft_length, kept=0):
        with Context(packed) as context:
            for first in range(0, 640, 8):
                context.feed([*texts[1][first : first + 8], *texts[3][first : first + draft_length]])
                context.remove(context.length() - draft_length + kept)
            return context.feed(texts[1][640:900], 260)

    reference = logits("", 0)
    without_drafts = steady_divergence(reference, logits("turbo3", 0))
    assert steady_divergence(reference, logits("turbo3", 6)) < 1.2 * without_drafts
    assert steady_divergence(reference, logits("turbo3", 6, kept=1)) > 10 * without_drafts


@pytest.mark.parametrize("kind", ["draft-simple", "ngram-simple"])
def test_a_server_accepts_drafts_that_quote_the_packed_cache(kind, draft_model):
    draft = ["-md", draft_model] if "draft" in kind else []
    with Server("-ctk turbo3 -ctv turbo3 -c 2048 -np 1 --spec-type", kind, *draft) as server:
        assert speculate(server, quoting_prompts())[0] > 0.5


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("-ctk turbo4 -ctv turbo3", [("turbo4", "turbo3"), ("turbo4", "turbo3")]),
        ("-ctk turbo4 -ctv turbo4 -ctkd turbo2 -ctvd turbo3", [("turbo2", "turbo3"), ("turbo4", "turbo4")]),
        ("-ctk turbo4 -ctv turbo4 -ctkd q8_0 -ctvd q8_0", [("turbo4", "turbo4")]),
        ("-ctk f16 -ctkd turbo3", [("turbo3", "f16")]),
    ],
)
def test_a_draft_cache_takes_its_own_types_or_the_targets(tiny, flags, expected):
    with Server(flags, "-c 1024 -np 1 --spec-type draft-simple --spec-draft-p-min 0 -md", tiny, model=tiny) as server:
        assert speculate(server, [document("docs/build.md")[:600]])[0] > 0.1
        assert sorted((report.keys, report.values) for report in reports(server.log)) == expected


@pytest.mark.parametrize("drafter", ["head in the model", "reader of the target's cache"])
def test_mtp_drafts_from_a_packed_cache_agree_with_those_from_f16(architectures, tmp_path, drafter):
    """A random model's best tokens lie close together, so only 8 bits can be held to the same ones."""
    if drafter == "head in the model":
        model, draft = models.qwen35_with_mtp_head(architectures / "qwen35-dense.gguf", tmp_path / "model.gguf"), []
    else:
        model = models.sharpened(architectures / "gemma4-dense.gguf", tmp_path / "model.gguf")
        draft = ["-md", models.gemma4_assistant(model, tmp_path / "assistant.gguf")]
    prompts = np.random.default_rng(1).integers(0, 128, (8, 900)).tolist()

    def drafts_and_output(device, variables):
        flags = "-c 2048 -np 1 -ub 64 -lv 5 --spec-type draft-mtp --spec-draft-n-max 2 --spec-draft-p-min 0"
        with Server(
            "--fit off -fa on -ngl 99 --device", device, flags, *draft, model=model, program="env", env=variables
        ) as server:
            output = speculate(server, prompts, 4)[1]
            candidates = [
                line.split("pos", 1)[1].split()[1] for line in server.log.splitlines() if "draft candidate   0" in line
            ]
            return candidates, output, reports(server.log)

    expected_drafts, expected_output, _ = drafts_and_output("none", {})
    plugin = {"GGML_BACKEND_PATH": BUILD / "lib/turboquant/libturboquant-plugin.so", "TURBOQUANT_DEVICES": "q8_0-q8_0"}
    drafts, output, packed = drafts_and_output("q8_0-q8_0", plugin)
    assert len(packed) == 2
    assert np.mean(np.array(output) == expected_output) > 0.85
    assert np.mean([a == b for a, b in zip(drafts, expected_drafts, strict=False)]) > 0.85
