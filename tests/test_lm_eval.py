"""lm-eval's results through evalkit, against those of its own `hf` model."""

import json
from pathlib import Path

import lm_eval
import pytest
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import evalkit
from evalkit import EvalkitError
from evalkit.backends.local.body import Body
from evalkit.integrations.lm_eval import EvalkitLM
from tests.lm_eval_tasks import KINDS, use_local_tasks
from tests.test_servers import TEMPLATE
from tests.tiny import TEXTS, save, tiny_model, tiny_tokenizer


@pytest.fixture
def folder(tmp_path_factory, monkeypatch):
    use_local_tasks(folder := tmp_path_factory.getbasetemp() / "tasks", monkeypatch)
    return folder


def responses(results, task):
    flat = json.loads(json.dumps([sample["resps"] for sample in results["samples"][task]]))
    while isinstance(flat[0], list):
        flat = [each for part in flat for each in part]
    return flat


@pytest.mark.parametrize(("adds_bos", "ctx", "chat"), [(False, 200, False), (True, 40, False), (True, 200, True)])
def test_all_three_kinds_of_request_equal_hfs(adds_bos, ctx, chat, folder, tmp_path):
    model = save(tmp_path / "model", tiny_model(), tiny_tokenizer(adds_bos, chat_template=TEMPLATE))
    manager = TaskManager(include_path=str(folder))
    hf = HFLM(model, max_length=ctx, device="cpu", dtype="float32")
    theirs = lm_eval.simple_evaluate(hf, tasks=list(KINDS), task_manager=manager, apply_chat_template=chat)
    ours = evalkit.lm_eval(model, tasks=list(KINDS), include_path=folder, ctx=ctx, apply_chat_template=chat)
    assert responses(ours, "writing") == responses(theirs, "writing") and len(set(responses(ours, "writing"))) > 3
    assert responses(ours, "choosing") == pytest.approx(responses(theirs, "choosing"), abs=1e-4)
    assert responses(ours, "rolling") == pytest.approx(responses(theirs, "rolling"), rel=1e-6)
    assert ("cut_prompts" in ours["config"]["evalkit"]) == (ctx == 40)


def test_a_task_that_takes_no_examples_is_named(checkpoint, folder, caplog):
    evalkit.lm_eval(checkpoint, tasks="choosing,rolling", include_path=folder, num_fewshot=1, limit=1, ctx=64)
    assert "--num-fewshot did not apply to rolling:" in caplog.text


def test_a_greedy_continuation_is_marked_as_one(checkpoint):
    ours = lm_eval.api.registry.get_model("evalkit").create_from_arg_string(
        f"pretrained={checkpoint}", {"batch_size": 1}
    )
    hf, texts = HFLM(checkpoint, device="cpu"), ["The", "If it", "While", "An"]
    written = hf.generate_until([Instance("", {}, (text, {"max_gen_toks": 1}), 0) for text in texts])
    requests = [Instance("", {}, pair, 0) for pair in zip(texts * 2, written + [" x"] * 4, strict=True)]
    found = [[is_greedy for _, is_greedy in model.loglikelihood(requests)] for model in (ours, hf)]
    assert found[0] == found[1] and len(set(found[0])) == 2


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [({"extend": "streaming", "weights": "q4_0"}, 1e-4), ({"extend": "yarn", "cache": "kivi:bits=8"}, 2e-3)],
)
def test_a_changed_model_gives_the_loss_that_score_does(changes, tolerance, checkpoint):
    record = evalkit.score(checkpoint, data=TEXTS[2:], protocol="lm-eval", ctx=200, **changes)
    model, tokens = EvalkitLM(checkpoint, ctx=200, **changes), record.metrics.tokens_scored
    (rolled,) = model.loglikelihood_rolling([Instance("", {}, (TEXTS[2],), 0)])
    ((continued, _),) = model.loglikelihood([Instance("", {}, ("", TEXTS[2]), 0)])
    assert [-rolled / tokens, -continued / tokens] == pytest.approx([record.metrics.loss] * 2, abs=tolerance)


def test_the_command_takes_a_method_and_a_budget_and_writes_lm_evals_files(checkpoint, folder, cli):
    words = "lm-eval", "--model", checkpoint, "--tasks", "choosing", "--include-path", folder, "--num-fewshot", 5
    assert "the model was trained to 64" in cli(*words)[2]
    assert "smallest budget" in cli(*words, "--extend", "self-extend", "--memory", "1MiB")[2]
    status, out, err = cli(*words, "--extend", "self-extend", "--output-path", "found")
    assert status == 0 and "|choosing|" in out, err
    (results,), (samples,) = (list(Path("found/tiny").glob(name)) for name in ("results*.json", "samples*.jsonl"))
    ran = json.loads(results.read_text())["config"]["evalkit"]["loglikelihood"]
    assert ran["settings"]["extension"]["group"] > 1 and len(samples.read_text().splitlines()) == 8


def test_what_it_cannot_do_is_refused(checkpoint, folder):
    for options, cause in [
        ({"tasks": "choosng"}, "no task 'choosng'"),
        ({"tasks": "rolling", "extend": "yarn"}, "Give --extend a --ctx"),
        ({"tasks": "rolling", "cache": "knorm:question=yes"}, "has neither"),
        ({"tasks": "writing", "cache": "knorm"}, "question=yes"),
        ({"tasks": "writing", "output_path": __file__}, "cannot be written"),
        ({"tasks": "writing", "ctx": 9}, "leaves none"),
        ({"tasks": "writing", "extend": "none,yarn"}, "one set-up"),
        ({"tasks": "writing", "metadata": "{"}, "--metadata"),
    ]:
        with pytest.raises(EvalkitError, match=cause):
            evalkit.lm_eval(checkpoint, include_path=folder, **options)
    for settings in ({"temperature": 0.7}, {"num_beams": 4}):
        with pytest.raises(EvalkitError, match="decodes greedily"):
            EvalkitLM(checkpoint).generate_until([Instance("", {}, ("A", settings), 0)])


def test_examples_and_each_question_are_read_once_for_all_choices(checkpoint, monkeypatch):
    model, read, hidden = EvalkitLM(checkpoint, ctx=999), [], Body.hidden
    questions = [f"{TEXTS[0]}\n{number}. {TEXTS[1]}" for number in range(6)]
    monkeypatch.setattr(Body, "hidden", lambda *given, **more: read.append(given[1].numel()) or hidden(*given, **more))
    model.loglikelihood([Instance("", {}, (text, letter), 0) for text in questions for letter in "ABCD"])
    examples, question = (len(model.tok_encode(text)) for text in TEXTS[:2])
    assert sum(read) < examples + 6 * (question + 12) + 200  # The checks at loading read the last.


def test_logits_that_are_not_finite_never_become_an_empty_reply(tmp_path):
    """These prompts have no right answer, so there is no loss that would show it."""
    model = tiny_model()
    model.lm_head.weight.data[7] = float("nan")
    with pytest.raises(EvalkitError, match="not finite"):
        EvalkitLM(save(tmp_path / "model", model)).generate_until([Instance("", {}, ("The", {"max_gen_toks": 2}), 0)])
