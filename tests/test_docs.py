"""The docs' Python examples run as they are."""

import re

import pytest

from tests.conftest import ROOT

# Blocks marked `py` are fragments of the reader's own program.
EXAMPLES = {
    page.name: code
    for page in sorted(ROOT.glob("docs/*.md"))
    if (code := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_an_example_runs_and_prints(page, from_hub, capsys):
    from_hub("pythia-14m")
    for code in EXAMPLES[page]:
        exec(code, {})
        assert capsys.readouterr().out
