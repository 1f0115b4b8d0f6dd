"""A small task of each of lm-eval's kinds, in files."""

import json
from functools import partialmethod

from tests.tiny import TEXTS

KINDS = {
    "choosing": "output_type: multiple_choice\ndoc_to_text: question\ndoc_to_choice: choices\ndoc_to_target: label\n"
    "num_fewshot: 2\nfewshot_config: {sampler: first_n}\nmetric_list: [{metric: acc}]",
    "writing": "output_type: generate_until\ndoc_to_text: question\ndoc_to_target: '{{choices[0]}}'\n"
    "generation_kwargs: {until: [e, ' t'], max_gen_toks: 9}\nmetric_list: [{metric: exact_match}]",
    "rolling": "output_type: loglikelihood_rolling\ndoc_to_text: ''\ndoc_to_target: text\n"
    "num_fewshot: 0\nmetric_list: [{metric: bits_per_byte}]",
}


def use_local_tasks(folder, monkeypatch):
    """They take the place of lm-eval's own, which take seconds to list and need the Hub."""
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr(TaskManager, "__init__", partialmethod(TaskManager.__init__, include_defaults=False))
    folder.mkdir(exist_ok=True)
    words = " ".join(TEXTS).split()
    rows = [
        {"question": " ".join(words[at : at + 1 + at % 9]), "choices": words[at + 9 : at + 12], "label": at % 3}
        | {"text": TEXTS[at % 3]}
        for at in range(0, 56, 7)
    ]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    for name, rest in KINDS.items():
        source = f"dataset_path: json\ndataset_kwargs: {json.dumps(data)}\ntest_split: test\nfewshot_split: test"
        (folder / f"{name}.yaml").write_text(f"task: {name}\n{source}\n{rest}\n")
