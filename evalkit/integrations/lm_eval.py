"""evalkit's engine as one of lm-eval's model classes. Importing this registers it there under the name `evalkit`."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from itertools import islice
from typing import Any

import lm_eval.models  # noqa: F401  lm-eval lists its own classes only while no other is registered.
import numpy as np
from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text

from evalkit.backends.choose import open_backend
from evalkit.backends.interface import Capability, Workload
from evalkit.backends.requests import GenerateRequest, ScoreRequest
from evalkit.errors import EvalkitError
from evalkit.methods.treatments import Treatments
from evalkit.models.chat import ChatTemplate
from evalkit.models.names import is_address
from evalkit.models.spec import DEFAULT_CTX
from evalkit.options import EngineOptions, MeasureOptions
from evalkit.run import budget, ranks
from evalkit.run.journal import Journal
from evalkit.run.progress import Progress
from evalkit.run.runner import Runner

log = logging.getLogger(__name__)

_IDLE_WHEN_GREEDY = {"do_sample", "temperature", "top_p", "top_k", "min_p"}
_NEUTRAL = {"num_beams": 1, "repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_new_tokens": 0}


@register_model("evalkit")
class EvalkitLM(TemplateLM):
    """`pretrained` is what `--model` takes, and the other keywords are the options of `evalkit lm-eval`."""

    def __init__(self, pretrained: Any, tokenizer: Any = None, batch_size: Any = None, **options: Any) -> None:
        super().__init__()
        if str(batch_size) not in ("None", "1", "auto"):  # lm-eval's own default is 1.
            raise EvalkitError("evalkit sizes its batches by the memory. Leave out batch_size, or give memory=.")
        if is_address(pretrained):
            raise EvalkitError("`lm-eval` runs a local model. For a server, lm-eval has its own `local-completions`.")
        asked = EngineOptions.parse(options)
        self._options, self._ctx = MeasureOptions(**{name: value for name, value in asked if name != "ctx"}), asked.ctx
        self._treatment, *others = treatments = Treatments(asked)
        if others or treatments.left_out:
            raise EvalkitError("lm-eval takes one set-up. Give one value each of --extend, --cache and --weights.")
        if self._treatment.cache.evicts and not self._treatment.cache.describe().question:
            raise EvalkitError("lm-eval does not say where a context ends. Give the cache the setting question=yes.")
        self.local: Any = open_backend(pretrained, tokenizer, self._options, None)
        self.tokenizer = self.local.tokenizer.inner
        self._trained = self.local.known_length(self._options)
        self._ran: dict[str, Any] = {}
        self._encoded = lru_cache(maxsize=8)(self._encode)  # lm-eval tokenises a context again for each choice.
        self.local.set_up(self._options, self._treatment, self._ctx or 2)  # What cannot work is refused at once.

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.local.tokenizer.bos_id(or_eos=True)

    @property
    def max_length(self) -> int:
        return self._ctx or self._trained or DEFAULT_CTX

    @property
    def tokenizer_name(self) -> str:
        return str(self.tokenizer.name_or_path).replace("/", "__")

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, "Leave out --apply-chat-template.")

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return self._template.render(
            chat_history, add_generation_prompt, continue_final_message=not add_generation_prompt
        )

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self._encoded(string, add_special_tokens is not False)

    def _encode(self, text: str, may_add: bool) -> list[int]:
        may_add &= not text.startswith(self.tokenizer.decode(self.prefix_token_id))
        ids = self.tokenizer.encode(text, add_special_tokens=may_add and self._options.bos == "auto", verbose=False)
        return [self.local.tokenizer.bos_id(), *ids] if may_add and self._options.bos == "yes" else ids

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        """They go as prompts with a given answer, so that what several share is read once."""
        if not all(context and targets for _, context, targets in requests):
            raise EvalkitError("The task has a continuation that is empty, or that joins its context in one token.")
        # The last token of a continuation is only predicted, and needs no room.
        contexts = self._fitted([(context, len(targets) - 1) for _, context, targets in requests])
        asked = [
            GenerateRequest(_ids(context), len(context) - 1, _ids(targets), bool, 0, is_teacher_forced=True)
            for context, (_, _, targets) in zip(contexts, requests, strict=True)
        ]
        found = [
            (-float(reply.losses.sum(dtype=float)), np.array_equal(reply.likeliest, request.targets))
            for request, reply in zip(asked, self._run("loglikelihood", asked), strict=True)
        ]
        return self._noted("loglikelihood", [arguments for arguments, _, _ in requests], found)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        if self._treatment.cache.evicts:
            raise EvalkitError("An eviction comes between a context and a question, and a perplexity task has neither.")
        if self._is_extended and not self._ctx:
            raise EvalkitError("A perplexity task reads windows of the trained length. Give --extend a --ctx too.")
        texts = [self.tok_encode(request.args[0]) for request in requests]
        windows = [
            list(utils.get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1)) for ids in texts
        ]
        asked = [ScoreRequest(_ids(read), len(read) - len(ids), _ids(ids)) for own in windows for read, ids in own]
        nats = (float(scores.losses.sum(dtype=float)) for scores in self._run("loglikelihood_rolling", asked))
        found = [-sum(islice(nats, len(own))) for own in windows]
        return self._noted("loglikelihood_rolling", [request.args for request in requests], found)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        rules = [self._rule(request.args[1]) for request in requests]
        texts = (self.tok_encode(request.args[0]) or [self.prefix_token_id] for request in requests)
        prompts = self._fitted([(ids, most) for ids, (_, most) in zip(texts, rules, strict=True)])
        asked = [
            GenerateRequest(_ids(ids), len(ids) - 1, _ids([]), partial(self._is_over, stops), most, rule=repr(stops))
            for ids, (stops, most) in zip(prompts, rules, strict=True)
        ]
        found = [
            postprocess_generated_text(self.tokenizer.decode(reply.ids.tolist(), skip_special_tokens=True), stops, None)
            for reply, (stops, _) in zip(self._run("generate_until", asked), rules, strict=True)
        ]
        return self._noted("generate_until", [request.args for request in requests], found)

    def _rule(self, given: dict[str, Any]) -> tuple[list[str], int]:
        """The texts that end a reply, and its most tokens."""
        settings = normalize_gen_kwargs(given)
        stops, most = settings.pop("until"), settings.pop("max_gen_toks")
        settings = {name: value for name, value in settings.items() if (name, value) not in _NEUTRAL.items()}
        if most < 1:
            raise EvalkitError(f"The task asks for replies of {most} tokens. Raise its max_gen_toks.")
        if unknown := ["do_sample"] if settings["do_sample"] else settings.keys() - _IDLE_WHEN_GREEDY:
            raise EvalkitError(f"evalkit decodes greedily, and the task asks for {min(unknown)}.")
        return list(filter(None, handle_stop_sequences(stops, self.tokenizer.eos_token))), most

    def _is_over(self, stops: list[str], ids: list[int]) -> bool:
        # A token has at least a byte, so only the last few can have completed a stop.
        ending = self.tokenizer.decode(ids[-2 - max((len(stop.encode()) for stop in stops), default=0) :])
        return ids[-1] in self.local.spec.eos_ids or any(stop in ending for stop in stops)

    @property
    def _is_extended(self) -> bool:
        return not self._treatment.method.describe().is_unpatched

    def _fitted(self, prompts: list[tuple[list[int], int]]) -> list[list[int]]:
        """Each comes with the room that it needs after it. They are cut as lm-eval does, but only to a given `ctx`."""
        longest = max((len(ids) + room for ids, room in prompts), default=0)
        if not self._ctx:
            if self._trained and longest > self._trained and not self._is_extended:
                raise EvalkitError(
                    f"A request needs {longest} tokens, and the model was trained to {self._trained}. Give --ctx "
                    f"{longest} or an --extend to read it whole, or --ctx {self._trained} to cut it as lm-eval does."
                )
            return [ids for ids, _ in prompts]
        if (room := max((room for _, room in prompts), default=0)) >= self._ctx:
            raise EvalkitError(
                f"An answer may have {room} tokens, which leaves none of --ctx {self._ctx} for its prompt."
            )
        if cut := sum(len(ids) + room > self._ctx for ids, room in prompts):
            log.warning("%d of %d prompts lose their start, to fit --ctx %d.", cut, len(prompts), self._ctx)
            self._ran["cut_prompts"] = self._ran.get("cut_prompts", 0) + cut
        return [ids[room - self._ctx :] for ids, room in prompts]

    def _run(self, kind: str, requests: Sequence[ScoreRequest]) -> list[Any]:
        if not requests:
            return []
        backend, options, generates = self.local, self._options, isinstance(requests[0], GenerateRequest)
        longest = max(each.first + max(len(each.targets), 1 + getattr(each, "most_written", 0)) for each in requests)
        set_up = backend.set_up(options, self._treatment, self._ctx or longest)
        needs = frozenset([Capability.GENERATE, Capability.PREDICT] if generates else [Capability.SCORE])
        held = budget.for_prompts(sum(len(each.tokens) for each in requests), len(requests))
        backend.check(workload := Workload(set_up, needs, longest, options.memory, held, shares_haystacks=generates))
        team = ranks.join() if backend.spans_ranks else ranks.Ranks()
        with backend.load(workload) as loaded, Progress(kind, options.progress and team.leads) as progress:
            runner = Runner(loaded, Journal(None, ""), team, progress, backend.require_unchanged)
            call: Callable[..., Any] = runner.generate if generates else runner.score
            results = [done.result for done in call(requests)]
            self._ran[kind] = {"settings": set_up.settings.model_dump(), "run": runner.describe_run().model_dump()}
        return results

    def _noted(self, kind: str, arguments: list[Any], results: list[Any]) -> list[Any]:
        for given, result in zip(arguments, results, strict=True):
            self.cache_hook.add_partial(kind, given, result)
        return results

    def get_model_info(self) -> dict[str, Any]:
        """lm-eval puts this into its results' `config`."""
        model = self.local.info.model_dump(exclude={"arguments"})
        return {"model_num_parameters": model["parameters"], "evalkit": {"model": model} | self._ran}


def _ids(tokens: list[int]) -> Any:
    return np.array(tokens, np.int32)
