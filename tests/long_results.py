"""A folder with every kind of record, for the tests of tables, figures and the page."""

import json
from functools import cache
from pathlib import Path

import evalkit
from tests.readers import Reader
from tests.tiny import TEXTS, save, tiny_model, tiny_tokenizer

NASTY = "<b>|=1+1 $x$ </script><img src=x onerror=alert(1)>"


@cache
def long_results(base: Path) -> Path:
    """Made once for each test process. Its commands run from `base / "long"`."""
    folder = base / "long"
    models = {
        name: save(folder / f"model{seed}", tiny_model(seed=seed))
        for seed, name in enumerate(("plain", "second", NASTY))
    }
    (data := folder / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS * 2))
    out = {"out": folder / "results"}
    for name, model in models.items():
        evalkit.score(model, name=name, data=data, ctx=[32] if name == NASTY else [32, 64], **out)
    own = {"model": models["plain"], "name": "plain"} | out
    evalkit.score(data=data, ctx=32, limit=2, **own)
    for changes in ({"extend": ["none", "self-extend"]}, {"cache": ["q4_0", "recent:keep=0.25"]}):
        evalkit.curve(data=data, ctx="32,64,128", spans=6, targets=8, **changes, **own)
    grid = {"ctx": "200,256", "depths": "0,100", "trials": 2, "max_new_tokens": 2}
    evalkit.needle(extend=["none", "self-extend"], **grid, **own)
    evalkit.needle(data=data, **grid | {"ctx": 200}, **own)
    evalkit.tasks(task="copying", ctx="512,640", samples=2, cache=["full", "q4_0"], **own)
    evalkit.needle(Reader(tiny_tokenizer(), sees=300), ctx="256,1k", depths="0,100", trials=2, **out)
    (folder / "suite.toml").write_text('score = [{ model = "./absent", data = "texts.jsonl", optional = true }]')
    evalkit.leaderboard(folder / "suite.toml", format="latex", **out)
    return folder
