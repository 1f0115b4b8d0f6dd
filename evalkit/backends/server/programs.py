"""What each server program takes and gives over HTTP. Nothing here trusts the answers: `backend.py` checks them."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from evalkit.backends.server.connection import Connection, DeniedError, RefusedError
from evalkit.corpus.documents import Message
from evalkit.errors import EvalkitError
from evalkit.models.token_bytes import byte_of_symbol

_NO_PENALTIES = {"temperature": 0, "frequency_penalty": 0, "presence_penalty": 0}
# Each token's id and text. The text is None for a token that holds a part of a character.
Tokens = list[tuple[int, str | None]]


class Completion(NamedTuple):
    read: int  # The prompt's tokens, by the server's count.
    text: str
    ids: list[int] | None
    written: int
    has_ended: bool  # The model ended it, and not a limit.


class Deployment(NamedTuple):
    """What a server says of its model."""

    ctx: int | None = None  # The most tokens of a prompt with its reply.
    trained_ctx: int | None = None
    parameters: int | None = None
    version: str | None = None
    slots: int | None = None  # The requests that it works on together, if that is few.
    weights: str | None = None  # Whatever it tells of its file, such as a hash, or a path and a size.


class Program:
    """OpenAI's completions, and nothing more."""

    name: ClassVar[str] = "a server"
    more_context: ClassVar[str] = "Raise the server's context length"
    shares_cache: ClassVar[bool] = True  # Requests that run together can use one cached prefix.
    tokenises: ClassVar[bool] = False
    takes_ids: bool | None = None  # None until it has been tried.
    # Fields that OpenAI lacks. A server that refuses them is asked without.
    extras: dict[str, Any] = {"repetition_penalty": 1, "repeat_penalty": 1}  # noqa: RUF012

    def __init__(self, connection: Connection, model: str) -> None:
        self.connection, self.model = connection, model

    def _ask(self, route: str, body: dict[str, Any]) -> Any:
        base = self.connection.api if route == "completions" else self.connection.root
        return self.connection.ask(base.join(route), {"model": self.model} | body)

    def _card(self) -> dict[str, Any]:
        if not (card := _cards(self.connection).get(self.model, {})) and type(self) is not Program:
            raise EvalkitError("The server no longer has the model that the run began with.")
        return card

    def describe(self) -> Deployment:
        card = self._card()
        return Deployment(card.get("max_model_len"), weights=card.get("root"))

    def complete(self, prompt: str | list[int], most: int) -> Completion:
        answer = self._ask("completions", {"prompt": prompt, "max_tokens": most} | _NO_PENALTIES | self.extras)
        (choice,), usage = answer["choices"], answer.get("usage")
        if not usage:
            raise EvalkitError("The server does not say how many tokens it read, so a cut prompt would go unseen.")
        if choice["finish_reason"] not in ("stop", "length", "eos"):
            raise EvalkitError("The server broke off or filtered a reply, so it is not the model's own.")
        counts = usage["completion_tokens"], choice["finish_reason"] != "length"
        return Completion(usage["prompt_tokens"], choice["text"], choice.get("token_ids"), *counts)

    def log_probabilities(self, ids: list[int], first: int) -> tuple[int, list[float]]:
        """How many tokens it read, and the log-probability of each from `first` on."""
        answer = self._ask(
            "completions", {"prompt": ids, "max_tokens": 1, "echo": True, "logprobs": 1, "temperature": 0}
        )
        found = answer["choices"][0]["logprobs"]["token_logprobs"]
        is_aligned = len(found) - len(ids) in (0, 1)  # The token that it wrote comes last, unless that was the end.
        return answer["usage"]["prompt_tokens"], found[first : len(ids)] if is_aligned else []

    def tokenise(self, text: str, adds_bos: bool = False, marks_are_text: bool = False) -> Tokens:
        raise NotImplementedError

    def detokenise(self, ids: list[int]) -> str:
        raise NotImplementedError

    def render(self, messages: Sequence[Message], prompt: bool, settings: dict[str, Any]) -> str:
        raise NotImplementedError


class Vllm(Program):
    name, more_context = "vLLM", "Raise vLLM's --max-model-len"
    tokenises = takes_ids = True
    extras = {"repetition_penalty": 1, "return_token_ids": True}  # noqa: RUF012

    def tokenise(self, text: str, adds_bos: bool = False, marks_are_text: bool = False) -> Tokens:
        answer = self._ask("tokenize", {"prompt": text, "add_special_tokens": adds_bos, "return_token_strs": True})
        return list(zip(answer["tokens"], map(self._text_of, answer["token_strs"]), strict=True))

    @cached_property
    def _is_byte_level(self) -> bool:
        """Such a vocabulary writes a space as this letter."""
        return "\u0120" in "".join(self._ask("tokenize", {"prompt": "a a", "return_token_strs": True})["token_strs"])

    def _text_of(self, name: str) -> str | None:
        if not (self._is_byte_level and byte_of_symbol().keys() >= set(name)):
            return name.replace("\u2581", " ") if len(name) != 6 or not name.startswith("<0x") else _byte(name[3:5])
        return _whole(bytes(map(byte_of_symbol().__getitem__, name)).decode(errors="replace"))

    def detokenise(self, ids: list[int]) -> str:
        return self._ask("detokenize", {"tokens": ids})["prompt"]

    def render(self, messages: Sequence[Message], prompt: bool, settings: dict[str, Any]) -> str:
        tools = {"tools": tools} if (tools := settings.pop("tools", None)) else {}
        body = {"messages": messages, "add_generation_prompt": prompt, "chat_template_kwargs": settings} | tools
        return self.detokenise(self._ask("tokenize", body)["tokens"])


class Sglang(Vllm):
    name, more_context = "SGLang", "Raise SGLang's --context-length"

    def log_probabilities(self, ids: list[int], first: int) -> tuple[int, list[float]]:
        """Its own route can take what comes before the scored tokens from the prefix cache."""
        body = {"input_ids": ids, "sampling_params": {"max_new_tokens": 0}} | self._adapter
        found = self._ask("generate", body | {"return_logprob": True, "logprob_start_len": first - 1})["meta_info"]
        scored = found["input_token_logprobs"][1:]  # The first has no value.
        is_aligned = [id for _, id, _ in scored] == ids[first:]
        return found["prompt_tokens"], [value for value, _, _ in scored] if is_aligned else []

    @cached_property
    def _adapter(self) -> dict[str, Any]:
        """That route goes by this field, and not by the model's name."""
        return {"lora_path": self.model} if self._card().get("parent") else {}

    def tokenise(self, text: str, adds_bos: bool = False, marks_are_text: bool = False) -> Tokens:
        """It names no tokens. Each is decoded after a word, since SentencePiece drops a space at the very start."""
        ids, word = (
            self._ask("tokenize", {"prompt": each, "add_special_tokens": adds})["tokens"]
            for each, adds in ((text, adds_bos), ("a", False))
        )
        distinct = list(set(ids))
        before, *texts = self._decoded([word, *([*word, id] for id in distinct)])
        found = {id: _whole(each.removeprefix(before)) for id, each in zip(distinct, texts, strict=True)}
        return [(id, found[id]) for id in ids]

    def detokenise(self, ids: list[int]) -> str:
        return self._decoded([ids])[0]

    def _decoded(self, rows: list[list[int]]) -> list[str]:
        return self._ask("detokenize", {"tokens": rows, "skip_special_tokens": False})["text"]


class LlamaServer(Program):
    name, more_context = "llama-server", "Raise llama-server's --ctx-size, which its --parallel slots divide"
    shares_cache = False
    tokenises = takes_ids = True

    def describe(self) -> Deployment:
        settings = self.connection.ask(self.connection.root.join("props").copy_add_param("model", self.model))
        meta, ctx = self._card().get("meta") or {}, settings["default_generation_settings"]["n_ctx"]
        version, slots = settings.get("build_info"), settings.get("total_slots")
        weights = f"{settings.get('model_path')} {meta.get('size')}"
        return Deployment(ctx, meta.get("n_ctx_train"), meta.get("n_params"), version, slots, weights)

    def complete(self, prompt: str | list[int], most: int) -> Completion:
        # With this one sampler, no penalty that the server was started with applies.
        greedy = {"temperature": 0, "samplers": ["top_k"], "top_k": 1, "mirostat": 0, "ignore_eos": False}
        answer = self._ask("completion", {"prompt": prompt, "n_predict": most, "return_tokens": True} | greedy)
        counts = answer["tokens_predicted"], answer["stop_type"] != "limit"
        # `truncated` after a whole reply means that the context was shifted, so the prompt's start was lost.
        was_shifted = answer["truncated"] and (counts[1] or counts[0] >= most)
        return Completion(
            0 if was_shifted else answer["tokens_evaluated"], answer["content"], answer["tokens"], *counts
        )

    def log_probabilities(self, ids: list[int], first: int) -> tuple[int, list[float]]:
        return len(ids), []

    def tokenise(self, text: str, adds_bos: bool = False, marks_are_text: bool = False) -> Tokens:
        body = {"content": text, "add_special": adds_bos, "parse_special": not marks_are_text, "with_pieces": True}
        tokens = self._ask("tokenize", body)["tokens"]
        return [(token["id"], token["piece"] if isinstance(token["piece"], str) else None) for token in tokens]

    def detokenise(self, ids: list[int]) -> str:
        return self._ask("detokenize", {"tokens": ids})["content"]

    def render(self, messages: Sequence[Message], prompt: bool, settings: dict[str, Any]) -> str:
        body = {"messages": messages, "add_generation_prompt": prompt, "chat_template_kwargs": settings}
        return self._ask("apply-template", body)["prompt"]


class Ollama(Program):
    """Its OpenAI route wraps the prompt in a chat template and cuts it without a word, so its own is used."""

    name = "Ollama"
    more_context = "Raise OLLAMA_CONTEXT_LENGTH where `ollama serve` runs, or num_ctx in the model's Modelfile"
    shares_cache = takes_ids = False

    def describe(self) -> Deployment:
        """Its context is known only while the model is loaded, which a request without a prompt does."""
        self._ask("api/generate", {"stream": False})
        facts, root = self._ask("api/show", {}).get("model_info") or {}, self.connection.root
        loaded = {each["name"]: each for each in self.connection.ask(root.join("api/ps"))["models"]}
        trained = facts.get(f"{facts.get('general.architecture')}.context_length")
        version = self.connection.ask(root.join("api/version"))["version"]
        # Not the hash of what is loaded: a model that has been replaced stays loaded for a while, under its name.
        hashes = {each["name"]: each["digest"] for each in self.connection.ask(root.join("api/tags"))["models"]}
        ctx, parameters = loaded.get(self.model, {}).get("context_length"), facts.get("general.parameter_count")
        return Deployment(ctx, trained, parameters, version, 1, hashes.get(self.model))

    def complete(self, prompt: str | list[int], most: int) -> Completion:
        # The Modelfile's own stop strings would end a reply as if the model had.
        settings = _NO_PENALTIES | {"top_k": 1, "repeat_penalty": 1, "num_predict": most, "stop": []}
        whole = {"raw": True, "truncate": False, "shift": False, "stream": False}
        answer = self._ask("api/generate", {"prompt": prompt, "options": settings} | whole)
        if answer.get("done") is False and answer["response"] and most > 1:
            # It gives up on a reply that repeats one token some 30 times, and then has no counts. That is cut off.
            return Completion(self.complete(prompt, 1).read, answer["response"], None, most, False)
        counts = answer.get("eval_count", 0), answer["done_reason"] == "stop"
        return Completion(answer["prompt_eval_count"], answer["response"], None, *counts)


def _whole(text: str) -> str | None:
    return None if "\ufffd" in text else text


def _byte(digits: str) -> str | None:
    return _whole(bytes.fromhex(digits).decode(errors="replace"))


def _cards(connection: Connection) -> dict[str, dict[str, Any]]:
    """By their ids. Empty for a server that lists none."""
    try:
        return {str(card["id"]): card for card in connection.ask(connection.api.join("models"))["data"] or ()}
    except DeniedError:
        raise
    except RefusedError:
        return {}


def public_name(model: str) -> str:
    """A server often knows its model by a path. What looks like a Hub id or a tag stays whole."""
    parts = model.replace("\\", "/").rstrip("/").split("/")
    is_path = len(parts) > 2 or parts[0] in ("", ".", "..", "~") or parts[0].endswith(":") or model.endswith(".gguf")
    return "".join(filter(str.isprintable, parts[-1] if is_path else model))[:100] or "model"


def identify(connection: Connection, wanted: str | None) -> Program:
    """The program at this address, and which of its models is meant."""
    cards, is_ollama = _cards(connection), False
    kind: type[Program] | None = {"vllm": Vllm, "sglang": Sglang, "llamacpp": LlamaServer}.get(
        next((str(card.get("owned_by")) for card in cards.values()), "")
    )
    with suppress(RefusedError, KeyError, TypeError):
        is_ollama = not kind and isinstance(connection.ask(connection.root.join("api/ps"))["models"], list)
    kind = kind or (Ollama if is_ollama else Program)
    found = [id for id in cards if wanted in (None, id, public_name(id), id.removesuffix(":latest"))]
    # Some serve more than they list. But one that lists a single model may answer with that, whatever is asked for.
    if wanted in cards or (wanted and not found and kind is Program and len(cards) != 1):
        return kind(connection, wanted)
    if len(found) != 1:
        listed = f"has {', '.join(map(public_name, list(cards)[:20]))}" if cards else "lists no model"
        advice = (
            "Name one with --served-model" if cards else "Check that the address ends in /v1, or give --served-model"
        )
        raise EvalkitError(f"The server {listed}. {advice}.")
    return kind(connection, found[0])
