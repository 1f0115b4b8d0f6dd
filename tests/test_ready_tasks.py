"""Other people's tasks: their files, their prompts and their own scores."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import evalkit
from evalkit import EvalkitError
from evalkit.backends.requests import Reply
from evalkit.task.rules import RULES, Asked
from evalkit.task.tables import answers_in
from tests.conftest import skip_outside_ci
from tests.readers import Reader
from tests.templates import tokenizer_of
from tests.tiny import TEXTS, tiny_tokenizer

STORIES = "1 Ann went to the shed.\n2 Where is Ann? \tshed\t1\n3 Ann went to the yard.\n4 Where is Ann?\tyard\t3\n"
STORIES += "1 Bob went to the loft.\n2 Where is Bob?\tloft\t1\n1 Cy went to the yard.\n2 Where is Cy?\tyard\t1\n"
BABI = 'source = "babi"\npath = "stories.txt"\ngrader = "babilong"\nmax_new_tokens = 20\nchat = false\n'
BABI += 'template = "\\n<context>\\n{context}\\n</context>\\n\\nQuestion: {question}"\n'
FILLER = " Zq" * 70


class Saying(Reader):
    """It replies with what `say` makes of the prompt, and keeps the prompts."""

    def __init__(self, say, tokenizer=None):
        super().__init__(tokenizer or tiny_tokenizer())
        self.say, self.prompts = say, []

    def answer(self, request):
        self.prompts += [prompt := self.tokenizer.decode(request.tokens)] * bool(request.max_new_tokens)
        ids = self.tokenizer.encode_prompt(self.say(prompt))[0][: request.max_new_tokens]
        return Reply(np.ones(len(request.targets), np.float32), ids, ids[:0])


def write(name, rows):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def write_ruler(start="", end="", lengths=(512, 1024)):
    for length, task in ((n, task) for n in lengths for task in ("niah_single_1", "qa_1")):
        texts = (f"{start}Text {n} of {length}.{FILLER}\nWhich?{end}" for n in range(3))
        rows = [{"input": text, "outputs": ["Cat", "dog"]} for text in texts]
        write(f"private/ruler/{length}/{task}/validation.jsonl", [row | {"answer_prefix": " It is"} for row in rows])
    return "private/ruler"


def test_rulers_folder_gives_its_lengths_its_rule_and_its_mean(cli):
    model = Saying(lambda prompt: " a concatenated DOG" if "512" in prompt else " a cat")
    record = evalkit.tasks(model, task=write_ruler())
    found = [(cell.task, cell.ctx, cell.score, cell.samples) for cell in record.cells]
    assert found == [
        ("niah_single_1", 512, 1, 3),
        ("qa_1", 512, 1, 3),
        ("niah_single_1", 1024, 0.5, 3),
        ("qa_1", 1024, 1, 3),
    ]
    assert ([length.score for length in record.lengths], record.metrics.effective_ctx) == ([1, 0.75], 512)
    assert [task.max_new_tokens for task in record.settings.tasks[:2]] == [128, 32]
    assert {f"Text 0 of 512.{FILLER}\nWhich? It is", "Which? It is"} <= set(model.prompts)
    (row,) = evalkit.leaderboard().others[0].rows
    assert (row["512"], row["1k"], row["Effective length"]) == (100, 75, 512)
    published = "".join(path.read_text() for path in Path("results").glob("[!.]*.*"))
    assert not re.search("private(?! text| settings)", published) and "concatenated" not in published
    assert "concatenated" in evalkit.load()[0].cells[0].haystacks[0].trials[0].answer

    assert evalkit.tasks(model, task="private/ruler", ctx="1k", samples=2).samples == 4
    assert evalkit.tasks(model, task="private/ruler/*/qa_1/*.jsonl").samples == 6
    with pytest.raises(EvalkitError, match="samples for 512, 1k only"):
        evalkit.tasks(model, task="private/ruler", ctx="2k")


def test_the_chat_template_is_put_in_only_where_the_samples_lack_it():
    tokenizer, ending = tokenizer_of("qwen 2.5"), "<|im_end|>\n<|im_start|>assistant\n"
    for start, end in ("", ""), ("<|im_start|>user\n", ending):
        evalkit.tasks(model := Saying(str, tokenizer), task=write_ruler(start, end), samples=1)
        assert model.prompts[0].count("Which?" + ending) == model.prompts[0].count("<|im_start|>user") == 1
    with pytest.raises(EvalkitError, match=r"holds a chat template already: it has \[INST\]"):
        evalkit.tasks(model, task=write_ruler("[INST] ", " [/INST]"))


KVPRESS = [
    {"context": f"Text {number % 3}. ", "question": f"Which, {number}? ", "answer_prefix": "It is"}
    | {"answer": ["cat", "d'og"], "task": task, "max_new_tokens": 9}
    for task in ("cwe", "qa_2")
    for number in range(6)
]


@pytest.mark.parametrize("name", ["4096/test-00000-of-00001.parquet", "4096/rows.csv", "4096/rows.jsonl"])
def test_kvpress_rows_are_grouped_by_task_and_share_their_contexts(name, monkeypatch):
    monkeypatch.setattr("evalkit.measures.task_cells._MOST_MISMATCH", 4096)  # These rows are tiny.
    Path("4096").mkdir()
    pd.DataFrame(KVPRESS).to_parquet("rows.parquet")
    frame = pd.read_parquet("rows.parquet")  # Its lists are now arrays, which a CSV file has without commas.
    {".parquet": frame.to_parquet, ".csv": frame.to_csv, ".jsonl": lambda name: write(name, KVPRESS)}[
        Path(name).suffix
    ](name)
    record = evalkit.tasks(model := Saying(lambda prompt: " d'og" * ("Text" in prompt)), task=name)
    found = [(c.task, c.ctx, c.score, c.control, [len(h.trials) for h in c.haystacks]) for c in record.cells]
    assert found == [("cwe", 4096, 0.5, 0, [2, 2, 2]), ("qa_2", 4096, 1, 0, [2, 2, 2])]
    assert model.prompts[0] == "Text 0. Which, 0? It is" and record.settings.tasks[0].max_new_tokens == 9


def test_longbench_rows_are_graded_by_their_own_metrics():
    rows = [{"input": "Who?", "context": "Some text.", "answers": ["the red fox", "a hen"], "dataset": "hotpotqa_e"}]
    rows += [{"input": "Passage...\nAnswer:", "context": "More.", "answers": ["fox"], "dataset": "triviaqa"}]
    rows += [{"input": "", "context": "Lots.", "answers": ["7"], "dataset": "passage_count"}]
    record = evalkit.tasks(Saying(lambda _: " The fox!\n7 or 8"), task=write("longbench.jsonl", rows))
    assert [cell.score for cell in record.cells] == pytest.approx([1 / 3, 1, 0.5]) and len(record.lengths) == 1
    with pytest.raises(EvalkitError, match="row 1 is of LongBench's gov_report, whose metric evalkit lacks"):
        evalkit.tasks(Saying(str), task=write("other.jsonl", [rows[0] | {"dataset": "gov_report"}]))


def test_a_chat_is_asked_its_last_turn():
    turns = [("human", "I am Ann."), ("gpt", "Hello."), ("human", "Who am I?"), ("gpt", "Ann")]
    file = write("chats.jsonl", [{"conversations": [{"from": role, "value": text} for role, text in turns]}])
    model = Saying(lambda prompt: "You are Ann." if "Ann" in prompt else "Annie?", tokenizer_of("qwen 2.5"))
    (cell,) = evalkit.tasks(model, task=file).cells
    assert (cell.score, cell.control) == (1, 0) and model.prompts[0].endswith("I?<|im_end|>\n<|im_start|>assistant\n")
    with pytest.raises(EvalkitError, match="needs a chat template"):
        evalkit.tasks(Saying(str), task=file)


def test_a_sorted_file_is_shuffled_where_the_data_decides_when_to_stop():
    rows = [{"question": f"Is {number} small?", "answer": "yes" if number < 200 else "no"} for number in range(400)]
    record = evalkit.tasks(Saying(lambda _: " yes"), task=write("sorted.jsonl", rows), within=10)
    assert record.samples < 150 and abs(record.lengths[0].score - 0.5) < record.lengths[0].margin
    assert evalkit.tasks(Saying(lambda _: " yes"), task="sorted.jsonl", samples=100).lengths[0].score == 1


def last_room(prompt):
    return " In the " + prompt.rpartition("went to the ")[2].partition(".")[0] + ". Or the loft."


def test_stories_follow_their_template_with_and_without_filler():
    Path("stories.txt").write_text(STORIES, newline="\r\n")
    Path("qa.toml").write_text(BABI)
    (cell,) = evalkit.tasks(model := Saying(last_room), task="qa.toml").cells
    assert (cell.task, cell.score, [len(haystack.trials) for haystack in cell.haystacks]) == ("qa", 1, [2, 1, 1])
    assert (
        model.prompts[1]
        == "<context>\nAnn went to the shed. Ann went to the yard.\n</context>\n\nQuestion: Where is Ann?"
    )
    record = evalkit.tasks(model := Saying(last_room), task="qa.toml", ctx="300,600", data=[" ".join(TEXTS) * 5])
    assert [(cell.ctx, cell.score, cell.samples) for cell in record.cells] == [(300, 1, 4), (600, 1, 4)]
    assert 480 < max(len(request.tokens) for request in model.asked) <= 580


def test_labels_become_numbers_whose_examples_come_in_rounds():
    Path("train.csv").write_text(
        "Text;Intent\n" + "".join(f"{w} {n};{w}s\n" for w in ("cat", "dog", "hen") for n in range(9))
    )
    keys = 'source = "labels"\npath = "train.csv"\nlabel = "Intent"\ngrader = "exact"\nmax_new_tokens = 4\n'
    Path("shots.toml").write_text(keys + 'template = "{context}{question} ="\nexample = "{text} = {label}\\n"')

    def label(prompt):
        *examples, asked = (line.split() for line in prompt.splitlines())
        return next((f" {words[-1]}\nmore" for words in examples if words[0] == asked[0]), "?")

    (cell,) = evalkit.tasks(model := Saying(label), task="shots.toml", ctx=200, samples=27).cells
    *examples, asked = model.prompts[0].splitlines()
    assert (cell.score, cell.control, cell.samples) == (1, 0, 27 - 3)  # Each label keeps an example that is not asked.
    assert not any(each.startswith(asked) for each in examples)
    assert all({each[-1] for each in examples[at : at + 3]} == set("012") for at in range(0, len(examples) - 2, 3))


def test_a_template_takes_any_column_and_leaves_the_rows_braces_alone():
    write("rows.jsonl", [{"Code": "f({x})", "ask": "{code}?", "gold": "B"}])
    keys = 'source = "rows"\npath = "rows.jsonl"\nanswer = "gold"\ngrader = "choice"\nopening = " ("\n'
    Path("code.toml").write_text(keys + 'template = "{{{code}}} {ask}"')
    assert evalkit.tasks(model := Saying(lambda _: "B)"), task=".").cells[0].score == 1
    assert model.prompts == ["{f({x})} {code}? ("]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("babilong", "bleu", "there is none named 'bleu'"),
        ("chat", "chats", "chats: Extra inputs"),
        ("{question}", "{query}", "must hold {context} and {question}"),
        ("stories.txt", "gone.txt", "names gone.txt"),
        ("stories.txt", "qa.toml", "line 1 is not in bAbI's form"),
        ("chat = false", 'label = "x"', 'does nothing unless the source is "labels"'),
        ("chat = false", "chat = no", "is not TOML"),
        pytest.param("20", "9" * 5000, "is not TOML", id="endless-number"),
        ("chat = false", "Max-New-Tokens = 5", "has max_new_tokens twice"),
    ],
)
def test_a_wrong_description_is_refused(old, new, cause):
    Path("stories.txt").write_text(STORIES)
    Path("qa.toml").write_text(BABI.replace(old, new))
    with pytest.raises(EvalkitError, match=cause):
        evalkit.tasks(Saying(str), task="qa.toml")


@pytest.mark.parametrize(
    ("grader", "reply", "references", "grade"),
    [
        ("f1", "The quick, quick fox.", ["a quick fox", "dog"], 0.8),
        ("words", "It is Rome.", ["rome"], 1),
        ("words", "Romeo", ["Rome"], 0),
        ("exact", ' "Rome."\nNext', ["rome"], 1),
        ("exact", "It is Rome", ["Rome"], 0),
        ("set-f1", "a1, b2 and c3", ["b2", "c3", "d4", "e5"], 4 / 7),
        ("ratio", "abcd", ["abxd"], 0.75),
        ("number", "Paragraph 12, not 1", ["Paragraph 12"], 0.5),
        ("choice", "A good one is (C).", ["C"], 1),
        ("choice", "I think A is right", ["A"], 1),
        ("choice", "None.", ["A"], 0),
    ],
)
def test_the_named_graders(grader, reply, references, grade):
    assert RULES[grader].grade(reply, Asked(references)) == pytest.approx(grade)


@pytest.mark.parametrize(("task", "published"), [(1, 52.8), (2, 32.1), (3, 13.7), (4, 51.2), (5, 63.7)])
def test_babilongs_grader_gives_its_published_scores(task, published, wikitext):
    if not (path := wikitext.parent / f"tasks/babilong-replies/qa{task}_0k.csv").is_file():
        skip_outside_ci("needs BABILong's stored replies, in tasks/babilong-replies beside WikiText's folder")
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    labels = {row["target"] for row in rows}
    grades = [RULES["babilong"].grade(row["output"], Asked([row["target"]], row["question"], labels)) for row in rows]
    assert round(100 * np.mean(grades), 1) == published


ROW = {"context": "Ann is in the shed.", "question": "Where is Ann?", "answer": "shed"}


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([ROW | {"choice_A": "shed", "choice_B": "loft"}], "'choice_a', which its prompt would lack"),
        ([ROW | {"options": ["shed", "loft"]}], "'options', which"),
        ([{"document": TEXTS[0], "question": "Where?", "answer": "shed"}], "'document', which"),
        (
            [{"context": "Shed.", "messages": [{"role": "user", "content": "Where?"}], "answer": "x"}],
            "'context', which",
        ),
        ([{"context": "Ann is in.", "query": "Where?", "answer": "shed"}], "no `question`"),
        ([ROW, ROW | {"context": None}], "row 2 has only 'question', but"),
        ([ROW, {"context": "Total", "answer": 13510.5}], "row 2"),
        ([ROW | {"task": "Find the patient's diagnosis"}], "a sentence in 'task'"),
        ([ROW | {"answer": float("nan")}], "no answer"),
        ([ROW | {"answer": "\ufeff"}], "no answer"),
        ([ROW | {"answer": "['C:\\Users\\x']"}], "backslash"),
        ([ROW | {"context": "Cut \ud83d"}], "half of a character"),
        ([{"messages": [{"role": "user", "content": "Cut \ud83d"}], "answer": "x"}], "half of a character"),
        ([ROW | {"dataset": "passage_count"}], "no reply could match"),
        ([ROW | {"max_tokens": 5}], "'max_tokens', which would be ignored. Name it `max_new_tokens`"),
        ([ROW | {"Answer Prefix": "In the"}], "'answer prefix', which would be ignored. Name it `answer_prefix`"),
        ([ROW | {"max_new_tokens": 5, "Max New Tokens": 7}], "two columns for max_new_tokens"),
    ],
)
def test_a_row_that_would_be_asked_or_graded_wrongly_is_refused(rows, cause):
    with pytest.raises(EvalkitError, match=cause):
        evalkit.tasks(Saying(str), task=write("rows.jsonl", rows))


@pytest.mark.parametrize(
    ("name", "rows", "reply", "score"),
    [
        ("rows", [{"input": "Ann is in the shed.", "question": "Where is Ann?", "target": "shed"}], "shed", 1),
        ("rows", [ROW | {"max_new_tokens": 20}], "shed", 1),
        ("rows", [ROW | {"answer": "C"}, ROW], "shed", 0.5),
        ("rows", [ROW | {"answer": 42.0}], "42", 1),
        ("rows", [ROW | {"answer": "[1234 5678]"}], "5678", 1),
        ("qa", [ROW | {"answer": "7"}], "17", 0),
    ],
)
def test_rows_of_other_shapes_get_their_whole_prompt_and_a_grader_that_fits(name, rows, reply, score):
    model = Saying(lambda _: f" {reply}")
    assert evalkit.tasks(model, task=write(f"{name}.jsonl", rows)).lengths[0].score == score
    assert any("shed.\n\n" in prompt and "Where is Ann?\nAnswer:" in prompt for prompt in model.prompts)


@pytest.mark.parametrize(
    ("grader", "reply", "answers", "grade"),
    [
        ("number", "3.5", ["3.5"], 1),
        ("number", "3.9", ["3.5"], 0),
        ("number", "1,500", ["1500"], 1),
        ("number", "-5", ["5"], 0),
        ("number", "Paragraphs 3-5", ["Paragraph 5"], 0.5),
        ("exact", '"Paris".', ["Paris"], 1),
        ("exact", "\u201cParis\u201d", ["Paris"], 1),
        ("set-f1", "A, B", ["A", "B"], 1),
        ("set-f1", "salt and pepper, oil and rice", ["salt and pepper", "oil", "rice"], 1),
        ("choice", "Answer: A because of that", ["A"], 1),
    ],
)
def test_graders_read_numbers_quotations_and_lists_whole(grader, reply, answers, grade):
    assert RULES[grader].grade(reply, Asked(answers)) == grade


def test_a_folders_name_is_a_length_only_if_the_prompts_agree():
    assert evalkit.tasks(Saying(str), task=write_ruler(lengths=(500, 1000))).settings.ctx == (500, 1000)
    with pytest.raises(EvalkitError, match="folder named 131072"):
        evalkit.tasks(Saying(str), task=write("131072/mine.jsonl", [ROW]))
    with pytest.raises(EvalkitError, match="--task is empty"):
        evalkit.tasks(Saying(str), task="")


def test_more_samples_of_rows_add_to_the_earlier_ones(checkpoint, caplog):
    caplog.set_level("INFO")
    task = write("rows.jsonl", [ROW | {"context": "Ann is in. " * count} for count in range(1, 5)])
    grown = [evalkit.tasks(checkpoint, task=task, samples=count, max_new_tokens=2) for count in (2, 4)][1]
    fresh = evalkit.tasks(checkpoint, task=task, samples=4, max_new_tokens=2, out=None)
    assert "2 samples came from earlier" in caplog.text
    assert grown.cells[0].answer_loss == pytest.approx(fresh.cells[0].answer_loss, abs=1e-4)


def test_every_label_has_an_example_or_the_length_is_refused():
    write("table.jsonl", [{"text": f"text {number}", "label": f"kind {number % 30}"} for number in range(60)])
    write("small.jsonl", [{"text": f"text {number}", "label": f"kind {number % 3}"} for number in range(9)])
    for name in ("table", "small"):
        description = 'source = "labels"\ntemplate = "{context}{question}\\nlabel:"\ngrader = "exact"\n'
        Path(f"{name}.toml").write_text(f'{description}path = "{name}.jsonl"\nmax_new_tokens = 4')
    with pytest.raises(EvalkitError, match="an example of each label"):
        evalkit.tasks(Saying(str), task="table.toml", ctx=200)
    assert evalkit.tasks(Saying(str), task="small.toml", ctx=200, samples=50).samples == 6


@pytest.mark.parametrize("header", ["Max New Tokens", "max-new-tokens", "maxNewTokens"])
def test_a_tables_limit_is_read_under_any_spelling(header):
    Path("rows.csv").write_text(f"Context,Question,Answer,{header}\nAnn is in the shed.,Where is Ann?,shed,7\n")
    assert evalkit.tasks(Saying(str), task="rows.csv").settings.tasks[0].max_new_tokens == 7


@pytest.mark.parametrize("table", ["story,query,gold\nIn.,Where?,shed\n", "story,query,gold\nIn.,question,input\n"])
def test_a_task_tables_header_is_not_mended_with_an_option_for_texts(table):
    Path("rows.csv").write_text(table)
    Path("rows.toml").write_text('source = "labels"\npath = "rows.csv"\ngrader = "exact"\n' + BABI.splitlines()[-1])
    for run, task in ((evalkit.tasks, "rows.csv"), (evalkit.tasks, "rows.toml"), (evalkit.needle, "rows.csv")):
        with pytest.raises(EvalkitError, match=r"has no (plain )?header.*Make its first line a header") as refusal:
            run(Saying(str), task=task, ctx=200)
        assert "--field" not in str(refusal.value)


def test_a_long_cell_that_only_starts_like_a_list_is_one_answer():
    """A pattern that could split the spaces between items in two ways would take 2**60 steps here."""
    assert answers_in({"answer": (cell := f"[{'1 ' * 60}... 9]")}) == [cell]


def test_a_column_in_braces_is_filled_in_or_refused():
    write("rows.jsonl", [{"Long Text": "Ann is in the shed.", "question": "Where?", "answer": "shed"}])
    keys = 'source = "rows"\npath = "rows.jsonl"\ngrader = "words"\n'
    Path("qa.toml").write_text(keys + 'template = "{Long Text} {question}"')
    with pytest.raises(EvalkitError, match="'long text', which a template cannot name"):
        evalkit.tasks(Saying(str), task="qa.toml")


@pytest.mark.parametrize(
    ("description", "stories", "cause"),
    [
        (BABI.replace("babilong", "number"), STORIES, "no reply could match"),
        (BABI, STORIES.replace("\tshed\t", "\t \t"), "line 2 is not in bAbI's form"),
        (BABI.replace("babilong", "choice").replace('"babi"', '"labels"'), "", "which `choice` cannot grade"),
    ],
    ids=["number", "blank", "choice"],
)
def test_a_description_whose_score_would_mean_nothing_is_refused(description, stories, cause):
    Path("stories.txt").write_text(stories)
    Path("qa.toml").write_text(description)
    with pytest.raises(EvalkitError, match=cause):
        evalkit.tasks(Saying(str), task="qa.toml", ctx=300, samples=1)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"needle": "It is 7.", "question": "Cut \ud83d", "answer": "7"}, "row 1 has half of a character"),
        ({"input": "Cut \ud83d", "outputs": ["7"]}, "row 1 has half of a character"),
        ({"input": "Which?", "outputs": ["\ud83d"]}, "row 1 has half of a character"),
        ({"input": "Which?", "outputs": [" "]}, "row 1 needs an input and a list of outputs"),
        ({"input": "Which?", "outputs": [["7"]]}, "row 1 needs an input and a list of outputs"),
    ],
)
def test_a_needle_grids_file_is_checked_too(row, cause):
    with pytest.raises(EvalkitError, match=cause):
        evalkit.needle(Saying(str), task=write("rows.jsonl", [row]), ctx=200 if "needle" in row else None)
