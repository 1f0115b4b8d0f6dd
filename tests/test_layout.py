"""The rules of docs/design.md hold, and the docs and suites name only what exists."""

import ast
import re

import pytest

from evalkit.methods import METHODS
from evalkit.models.names import hub_id
from evalkit.suite.entries import read_suite
from tests.conftest import ROOT

# Each may import only from those before it.
LAYERS = [
    *("errors", "units", "host", "options", "hub", "usercode", "corpus", "records", "plugins", "models", "kernels"),
    *("methods", "outdated", "backends", "run", "task", "keywords", "measures", "report", "api", "suite", "results"),
    *("diagnosis", "training", "integrations", "cli"),
]
WITHOUT_TORCH = {"corpus", "records", "task", "measures", "report", "suite", "diagnosis"}
PACKAGE = ROOT / "evalkit"


def nodes(*, outside=(), inside=("",)):
    """Every node of the package's code, with its file's name."""
    for path in sorted(PACKAGE.rglob("*.py")):
        name = path.relative_to(PACKAGE).as_posix()
        if name.startswith(inside) and not name.startswith(outside):
            yield from ((name, node) for node in ast.walk(ast.parse(path.read_text())))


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
    allowed = {*LAYERS[: LAYERS.index(layer) + 1], "__version__"}
    assert paths and {name[1] for name in names if name[0] == "evalkit" and name[1:]} <= allowed
    assert layer not in WITHOUT_TORCH or not {"torch", "transformers"} & {name[0] for name in names}


def test_every_part_is_in_a_layer():
    assert {path.stem for path in PACKAGE.iterdir() if path.name[0] != "_" and path.suffix != ".typed"} == set(LAYERS)


def test_nothing_that_measures_knows_of_plans_or_engines():
    measuring = {"inside": ("measures/", "run/", "task/", "methods/", "backends/"), "outside": ("backends/local/",)}
    words = [
        (name, word)
        for name, node in nodes(**measuring)
        for field in ("id", "attr", "arg", "name", "module")
        if isinstance(word := getattr(node, field, None), str) and not isinstance(node, ast.keyword)
    ]
    assert len(words) > 1000 and not [pair for pair in words if re.search("plan|engine|footprint", pair[1].lower())]
    assert {name for name, word in words if "backends.local" in word} == {"backends/choose.py"}


def test_only_methods_know_a_method_by_its_name():
    """Some names are also types of RoPE in a model's config, which `models/` reads."""
    found = []
    for name, node in nodes(outside=("methods/",)):
        if isinstance(node, ast.Compare | ast.Match) or "startswith" in ast.unparse(getattr(node, "func", ast.Pass())):
            parts = list(ast.walk(node))
            reads_name = any(isinstance(part, ast.Attribute) and part.attr == "method" for part in parts)
            constants = {part.value for part in parts if isinstance(part, ast.Constant)}
            names = constants & METHODS.keys() - {"none", "dynamic", "linear", "yarn"}
            found += [(name, ast.unparse(node))] if names or (reads_name and "extension" in ast.unparse(node)) else []
    assert found == []


def test_other_libraries_private_attributes_live_in_one_file():
    own = {node.attr for _, node in nodes() if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"}
    own |= {node.name for _, node in nodes() if isinstance(node, ast.FunctionDef)} | {"_replace", "_asdict"}
    found = []
    for name, node in nodes(outside=("models/internals.py", "kernels/operators.py")):
        word = node.attr if isinstance(node, ast.Attribute) else node.value if isinstance(node, ast.Constant) else ""
        if isinstance(word, str) and re.fullmatch(r"_(?!evalkit)[a-z][a-z_]{3,}", word) and word not in own:
            found.append((name, word))
    # These are keys in saved files, and the end of a public name.
    assert {word for _, word in found} <= {"_name_or_path", "_data_files", "_inv_freq"}, found


@pytest.mark.parametrize("path", sorted((ROOT / "suites").glob("*.toml")), ids=lambda path: path.name)
def test_the_suites_parse_and_their_short_names_are_known(path):
    assert all("/" in hub_id(entry.options["model"]) for entry in read_suite(path).entries)


def test_links_in_the_docs_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("model_cards/*.md")]:
        targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
        assert [target for target in targets if not (page.parent / target).exists()] == [], page
