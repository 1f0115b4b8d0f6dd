"""torch and transformers are imported late here, because no worker starts until pytest has read this file."""

import atexit
import gc
import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import httpx2
import pytest
from hypothesis import HealthCheck, settings

from evalkit import EvalkitError
from evalkit.cli.process import skip_last_collection
from evalkit.models.location import locate

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("long", settings.get_profile("seeded"), max_examples=5000)
settings.load_profile("seeded")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
# As in the CLI: torch and transformers make a million lasting objects, which are slow to go through.
gc.set_threshold(20_000, 50, 100)
atexit.register(skip_last_collection)
atexit.register(gc.unfreeze)  # This runs first, and undoes `short_collections`.
if "PYTEST_XDIST_WORKER" in os.environ:  # Workers that each use every core only get in each other's way.
    import torch

    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
if "EVALKIT_DATA_DIR" in os.environ:
    os.environ["EVALKIT_DATA_DIR"] = str(Path(os.environ["EVALKIT_DATA_DIR"]).resolve())

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests/fixtures/format-1"  # Records that version 0.2.0 wrote.
COMMAND = [sys.executable, "-m", "evalkit"]


def launcher(ranks):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return [*torchrun, f"--nproc-per-node={ranks}"]


def skip_outside_ci(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """evalkit and accelerate collect garbage between runs. They need look only at what this file's tests have made."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def wikitext():
    folder = Path(os.environ.get("EVALKIT_DATA_DIR", "."))
    if not (folder / "wiki.valid.raw").is_file():
        skip_outside_ci("needs WikiText: set EVALKIT_DATA_DIR to the folder of wiki.valid.raw and wiki.test.raw")
    return folder


@pytest.fixture(scope="session", autouse=True)
def hub_is_asked_once():
    """Each load asks the Hub about the same files again. Its answers are kept, but not its errors or any download."""
    answers, send = {}, httpx2.HTTPTransport.handle_request

    def remembering(transport, request):
        if request.method != "HEAD" or request.url.host != "huggingface.co":
            return send(transport, request)
        if request.url not in answers:
            response = send(transport, request)
            if response.is_error and response.status_code != 404:
                return response
            response.read()
            answers[request.url] = response.status_code, response.headers
        status, headers = answers[request.url]
        return httpx2.Response(status, headers=headers)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(httpx2.HTTPTransport, "handle_request", remembering)
        yield


@pytest.fixture(scope="session")
def from_hub():
    """Gives a model's Hub id, or skips if it cannot be had."""

    @cache
    def find(name):
        try:
            return locate(name).path
        except EvalkitError as error:
            return skip_outside_ci(str(error))

    return find


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of `tiny.tiny_model()`. Tests must not change it."""
    from tests import tiny

    return tiny.save(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture
def texts_file(tmp_path):
    from tests import tiny

    path = tmp_path / "texts.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in tiny.TEXTS))
    return str(path)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the CLI in this process, without its process-wide settings. Gives the status, stdout and stderr."""
    from evalkit.cli import main, process

    monkeypatch.setattr(process, "prepare", lambda quiet, debug: None)

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["evalkit", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main.main()
        return stopped.value.code, *capsys.readouterr()

    return run


def run_python(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code],
        capture_output=True,
        text=True,
        env=os.environ | environment,
        check=False,
    )
