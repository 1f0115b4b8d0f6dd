"""Imports run one way, and the docs and suites name only what exists."""

import ast
import re

import pytest

from evalkit.models.names import hub_id
from evalkit.suite.entries import read_suite
from tests.conftest import ROOT

# Each may import only from those before it.
LAYERS = [
    *("errors", "units", "host", "options", "hub", "usercode", "corpus", "records", "models", "kernels", "extend"),
    *("engine", "measures", "report", "api", "suite", "training", "cli"),
]
WITHOUT_TORCH = {"corpus", "records", "report", "suite"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    paths = [*(ROOT / "evalkit" / layer).rglob("*.py"), *(ROOT / "evalkit").glob(f"{layer}.py")]
    names = [name for path in paths for name in imports(path)]
    assert paths and {name[1] for name in names if name[0] == "evalkit"} <= {
        *LAYERS[: LAYERS.index(layer) + 1],
        "__version__",
    }
    assert layer not in WITHOUT_TORCH or not {"torch", "transformers"} & {name[0] for name in names}


@pytest.mark.parametrize("path", sorted((ROOT / "suites").glob("*.toml")), ids=lambda path: path.name)
def test_the_suites_parse_and_their_short_names_are_known(path):
    assert all("/" in hub_id(entry.options["model"]) for entry in read_suite(path).entries)


def test_links_in_the_docs_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("model_cards/*.md")]:
        targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
        assert [target for target in targets if not (page.parent / target).exists()] == [], page
