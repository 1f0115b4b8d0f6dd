"""A server as a back end. Every answer is held to what was sent, so that a cut prompt never becomes a low score."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from multiprocessing.pool import ThreadPool
from pathlib import Path
from threading import RLock
from typing import Any, Self

import numpy as np

from evalkit.backends.interface import Backend, Capability, SetUp, Workload
from evalkit.backends.prompt_order import reading_order, shared_length
from evalkit.backends.requests import Batch, GenerateRequest, Reply, ScoreRequest, Scores
from evalkit.backends.server.connection import Connection, RefusedError
from evalkit.backends.server.programs import Completion, identify, public_name
from evalkit.backends.server.tokenizer import ServerTokenizer
from evalkit.errors import EvalkitError, NoTokenizerError
from evalkit.methods.treatments import Treatment
from evalkit.models.names import NumberedAddress
from evalkit.models.spec import named_tokenizer
from evalkit.models.tokens import Tokenizer
from evalkit.options import MeasureOptions
from evalkit.records.schema import SERVED, ModelInfo, Run, Settings, digest

_USUAL_CONCURRENCY, _A_LANES_BATCH = 8, 8
_TOO_LONG = re.compile(r"context (size|length|window)|too long|longer than|max.model.len", re.IGNORECASE)
# Tokenizers differ on digits, spaces and other scripts. So two that cut this alike are nearly always one.
_PROBE = "In 1987, Zo\u00eb's 14 kilograms of rhubarb\n\n    cost $2,305.50; unbelievably, \u6771\u4eac paid. Then"
# A server that is sent text tokenises it by itself, and may join a few tokens in another way.
_MISCOUNT = 2
_FORCED_AT_ONCE = 16


class ServerBackend(Backend):
    dtype = SERVED

    def __init__(self, address: str, tokenizer: Any, options: MeasureOptions) -> None:
        self._options, self._lock = options, RLock()  # A tokenizer serves one thread at a time.
        self._connection = Connection(address, options.key_env, options.timeout)
        with _in_known_form():
            self._program = program = identify(self._connection, options.served_model)
            self._deployment = program.describe()
            self.tokenizer, tokenizer_name = self._choose_tokenizer(tokenizer, options)
            self.capabilities = self._try_it()
            source, words = public_name(program.model), self.tokenizer
            number = f" (server {address.number})" if isinstance(address, NumberedAddress) else ""
            name = options.name or f"{source} on {program.name}{number}"
            self.info = ModelInfo(
                name=name,
                source=source,
                server=program.name,
                architecture="served",
                parameters=self._deployment.parameters or 0,
                trained_ctx=self._deployment.trained_ctx,
                tokenizer=tokenizer_name,
                fingerprint=digest(program.name, source, name, tokenizer_name, self._deployment),
                uses_bos=self._adds_bos or words.uses_bos(),
                adds_bos=self._adds_bos or words.adds_bos(),
                template_has_bos=words.template_has_bos,
                has_chat_template=bool(words.inner.chat_template),
            )

    def _choose_tokenizer(self, given: Any, options: MeasureOptions) -> tuple[Tokenizer, str | None]:
        if isinstance(given, str | Path):
            return named_tokenizer(str(given), options.trust_remote_code)
        if given is not None:
            return Tokenizer(given), type(given).__name__
        if self._program.tokenises:
            with suppress(RefusedError):  # A proxy may pass on only OpenAI's routes.
                return ServerTokenizer(self._program), None
        raise NoTokenizerError("This server cannot tokenise. Name its model's tokenizer with --tokenizer.")

    def _try_it(self) -> frozenset[Capability]:
        """Learn what it takes and gives, and that the tokenizer is its model's."""
        program, ids = self._program, self.tokenizer.encode_prompt(_PROBE)[0].tolist()
        try:
            read = program.complete(_PROBE, 1).read
        except RefusedError:
            program.extras = {}
            read = program.complete(_PROBE, 1).read
        theirs = ids
        with suppress(RefusedError):
            theirs = [id for id, _ in program.tokenise(_PROBE)] if program.tokenises else ids
        has_bos = self.tokenizer.inner.bos_token_id is not None
        if theirs != ids or read - len(ids) not in (0, int(has_bos)):
            raise EvalkitError(
                f"The server reads a text of {len(ids)} tokens as {read} other ones. Either --tokenizer is not its "
                "model's, or it wraps completions in a template of its own."
            )
        self._adds_bos, found = read > len(ids), {Capability.GENERATE, Capability.PREDICT}
        if program.takes_ids is None:
            program.takes_ids = False
            with suppress(RefusedError):
                program.takes_ids = program.complete(ids, 1).read == len(ids)
        self._gives_ids = program.takes_ids and bool(program.complete(ids, 1).ids)
        found |= {Capability.THINK} if self._gives_ids else set()  # Text may lack the mark that ends a thought.
        if program.takes_ids:
            with suppress(RefusedError, KeyError, TypeError):
                found |= {Capability.SCORE} if _are_sound(program.log_probabilities(ids, 1)[1], len(ids) - 1) else set()
        return frozenset(found)

    def set_up(self, options: MeasureOptions, treatment: Treatment, ctx: int, reply: int = 0) -> SetUp[Settings]:
        if treatment != Treatment():
            raise EvalkitError("--extend, --cache and --weights cannot reach into a server. Set them in the server.")
        return super().set_up(options, treatment, ctx, reply)

    def check(self, workload: Workload) -> None:
        if Capability.SCORE in workload.needs - self.capabilities:
            raise EvalkitError(
                f"{self.info.name} gives no log-probabilities of a prompt's tokens, so it has no loss. "
                "`needle` and `tasks` need none."
            )
        super().check(workload)
        # A server wants room for a token after those that it scores.
        needed, ctx = workload.longest + (Capability.SCORE in workload.needs), self._deployment.ctx
        if ctx and needed > ctx:
            raise self._too_short(f"The server's context has {ctx} tokens, and this needs {needed}.")

    def _too_short(self, finding: str) -> EvalkitError:
        return EvalkitError(f"{finding} {self._program.more_context}, or lower --ctx.")

    @contextmanager
    def load(self, workload: Workload) -> Iterator[Self]:
        ctx, slots = self._deployment.ctx, self._deployment.slots
        # llama-server's slots may share one context, and requests fail when together they overflow it.
        fitting = min(slots, max(1, (ctx or 0) // workload.longest)) if slots else _USUAL_CONCURRENCY
        self._lanes = self._options.concurrency or fitting
        with ThreadPool(self._lanes) as self._pool:
            try:
                yield self
            except BaseException:
                self._connection.close()
                raise

    def require_unchanged(self) -> None:
        """A model can be replaced between two requests, without any outage."""
        if not self._connection.closed.is_set():
            with _in_known_form():
                deployment = self._program.describe()
            if deployment != self._deployment:
                raise EvalkitError("The server now has another model or context, so there is no record.")

    def describe_run(self, seconds: float) -> Run:
        how = f"{self._lanes} at once, as {'token ids' if self._program.takes_ids else 'text'}"
        how += f", over {self._connection.outages} outages" if self._connection.outages else ""
        device = " ".join(filter(None, (self._program.name, self._deployment.version)))
        return Run.ending_now(seconds, device=device, peak_memory_bytes=0, plan=how)

    def batches(self, requests: Sequence[ScoreRequest]) -> list[Batch]:
        """Prompts that start alike follow each other, so that the server's prefix cache helps."""
        order, size = list(reading_order([request.tokens for request in requests])), _A_LANES_BATCH * self._lanes
        parts = (order[start : start + size] for start in range(0, len(order), size))
        return [Batch(part, sum(len(requests[index].tokens) for index in part)) for part in parts]

    def score(self, requests: Sequence[ScoreRequest]) -> list[Scores]:
        return self._side_by_side(self._scores, requests)

    def generate(self, requests: Sequence[GenerateRequest]) -> list[Reply]:
        return self._side_by_side(self._reply, requests)

    def _side_by_side[Request: ScoreRequest](
        self, answer: Callable[[Request], Any], requests: Sequence[Request]
    ) -> list[Any]:
        """Of neighbours that share most of a prompt, the first goes alone, so that the others find it cached."""
        pairs = enumerate(pairwise(request.tokens for request in requests), 1)
        cuts = [0, *(at for at, pair in pairs if 2 * shared_length(*pair) < len(pair[1])), len(requests)]
        stages: list[list[Sequence[int]]] = [[range(*ends) for ends in pairwise(cuts)]]
        if self._program.shares_cache:
            stages = [[[at] for at in cuts[:-1]], [[at] for at in range(len(requests)) if at not in cuts]]

        def in_turn(places: Sequence[int]) -> list[tuple[int, Any]]:
            with _in_known_form():
                try:
                    return [(at, answer(requests[at])) for at in places]
                except RefusedError as error:
                    raise self._too_short(str(error)) if _TOO_LONG.search(str(error)) else error from None

        found = dict(pair for stage in stages for done in self._pool.imap_unordered(in_turn, stage) for pair in done)
        return [found[at] for at in range(len(requests))]

    def _scores(self, request: ScoreRequest) -> Scores:
        ids = [*request.tokens[: request.first + len(request.targets)].tolist(), int(request.targets[-1])]
        read, found = self._program.log_probabilities(ids, request.first + 1)
        self._require_whole(read, len(ids))
        if not _are_sound(found, len(request.targets)):
            raise EvalkitError("The server did not give a log-probability for each token, so there is no record.")
        return Scores(-np.array(found, np.float32))

    def _reply(self, request: GenerateRequest) -> Reply:
        prompt, thought, ids = request.tokens.tolist(), list[int](), list[int]()
        if (thinking := request.thinking) and request.max_new_tokens:
            thought = self._write(prompt, thinking.most_tokens)
            with self._lock:
                ends = (count for count in range(1, len(thought)) if thinking.is_over(thought[:count]))
                prompt += thinking.closed(thought := thought[: next(ends, None)])
        if request.max_new_tokens:
            ids = self._write(prompt, request.max_new_tokens)
            with self._lock:  # It is cut where a local model would have stopped.
                ids = ids[: 1 + bisect_left(range(1, len(ids)), True, key=lambda n: request.is_settled(ids[:n]))]
        likeliest = self._likeliest(prompt, request.targets.tolist()) if request.is_teacher_forced else []
        # The right answer's loss would take a second request, which most servers answer without their prefix cache.
        return Reply(np.empty(0, np.float32), *(np.array(each, np.int32) for each in (ids, thought, likeliest)))

    def _likeliest(self, prompt: list[int], targets: list[int]) -> list[int]:
        """The likeliest token in each target's place, given the right ones before it.

        A greedy reply shows those up to its first mistake. The next request goes on after the right token there.
        """
        found: list[int] = []
        while left := targets[len(found) :]:
            most = min(len(left), _FORCED_AT_ONCE if self._gives_ids else 1)
            written = self._write(prompt + targets[: len(found)], most, left[0])
            found += written[: min(len(left), 1 + shared_length(np.array(written, np.int32), np.array(left, np.int32)))]
        return found

    def _write(self, prompt: list[int], most: int, expected: int | None = None) -> list[int]:
        """At least one token. If the model ended the reply, the last says so."""
        done, end = self._complete(prompt, most), self.tokenizer.inner.eos_token_id
        decode, tail = self.tokenizer.decode, prompt[-4:]
        with self._lock:
            if done.ids and done.has_ended:  # The token that ended it is not in the text, and may not be known here.
                return [*done.ids[: None if done.text.endswith(decode(done.ids[-1:])) else -1], end]
            if done.ids:
                return done.ids
            # Text can be cut into tokens in several ways, so a given token is known by its text.
            if expected is not None and decode([*tail, expected]) == decode(tail) + done.text:
                return [expected]
            ids = self.tokenizer.encode_prompt(done.text)[0].tolist() if done.text else []
        return (ids[:1] if expected is not None else ids) + [end] * (done.has_ended or not ids)

    def _complete(self, prompt: list[int], most: int) -> Completion:
        sent: str | list[int] = prompt
        if not self._program.takes_ids:
            if self._adds_bos and prompt[0] != self.tokenizer.inner.bos_token_id:
                raise EvalkitError("This server puts a BOS before every prompt. Leave out --bos.")
            with self._lock:
                sent = self.tokenizer.decode(prompt[self._adds_bos :])
        done = self._program.complete(sent, most)
        self._require_whole(done.read, len(prompt))
        if not done.has_ended and done.written < most:
            raise self._too_short(f"The server broke off a reply after {done.written} of {most} tokens.")
        return done

    def _require_whole(self, read: int, sent: int) -> None:
        miscount = 0 if self._program.takes_ids else _MISCOUNT
        if read < sent - miscount:
            raise self._too_short(f"The server cut a prompt of {sent} tokens{f' to {read}' * bool(read)}.")
        if read > sent + miscount:
            raise EvalkitError(f"The server read {read} tokens of a prompt of {sent}. Check --tokenizer.")


def _are_sound(found: list[Any], count: int) -> bool:
    """vLLM writes -9999 for a probability of 0, and can be set to give raw logits."""
    return len(found) == count and all(isinstance(value, int | float) and -9999 < value < 1e-3 for value in found)


@contextmanager
def _in_known_form() -> Iterator[None]:
    try:
        yield
    except EvalkitError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise EvalkitError("The server's answer does not have the form that its API describes.") from error
