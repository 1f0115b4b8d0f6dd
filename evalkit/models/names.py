"""Short names for well-known models."""

import re
from difflib import get_close_matches

_PYTHIA_SIZES = ["14m", "31m", "70m", "160m", "410m", "1b", "1.4b", "2.8b", "6.9b", "12b"]

_HUB_IDS = [
    *(f"EleutherAI/pythia-{size}{edition}" for size in _PYTHIA_SIZES for edition in ("", "-deduped")),
    *(f"openai-community/gpt2{size}" for size in ("", "-medium", "-large", "-xl")),
    "distilbert/distilgpt2",
    *(f"HuggingFaceTB/SmolLM2-{size}{tuning}" for size in ("135M", "360M", "1.7B") for tuning in ("", "-Instruct")),
    "cerebras/Cerebras-GPT-111M",
    "cerebras/Cerebras-GPT-256M",
    "cerebras/btlm-3b-8k-base",
    "openlm-research/open_llama_3b",
    "openlm-research/open_llama_7b",
    "mistralai/Mistral-7B-v0.1",
    "google/gemma-1.1-2b-it",
]


def _fold(name: str) -> str:
    return name.lower().replace("_", "-")


SHORT_NAMES = {_fold(hub_id.partition("/")[2]): hub_id for hub_id in _HUB_IDS}
_ALIASES = {"btlm-3b": "btlm-3b-8k-base", "mistral-7b": "mistral-7b-v0.1"}


def is_address(model: object) -> bool:
    return isinstance(model, str) and model.strip().lower().startswith(("http://", "https://"))


class NumberedAddress(str):
    """One of a command's several servers. They may say the same of their models, and an address is not published."""

    number: int

    @classmethod
    def of(cls, address: str, number: int) -> NumberedAddress:
        numbered = cls(address)
        numbered.number = number
        return numbered


def lacks_scheme(model: object) -> bool:
    """As in `localhost:8080/v1`, which must not be sent to the Hub as a name."""
    return isinstance(model, str) and bool(re.fullmatch(r"([\w.-]+|\[[\w:]+\]):[0-9]+(/.*)?", model.strip()))


def hub_id(name: str) -> str:
    folded = _fold(name)
    return SHORT_NAMES.get(_ALIASES.get(folded, folded), name)


def short_name(repo: str) -> str:
    return next((name for name, known in SHORT_NAMES.items() if known.lower() == repo.lower()), repo)


def as_folder(name: str) -> str:
    """A folder's name, written so that a command cannot take it for a short name."""
    return name if hub_id(name) == name else f"./{name}"


def suggestion(name: str) -> str | None:
    close = get_close_matches(_fold(name.rpartition("/")[2]), SHORT_NAMES, n=1, cutoff=0.7)
    return close[0] if close and hub_id(name) not in _HUB_IDS else None
