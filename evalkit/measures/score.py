"""`evalkit score`: the loss of a text, window by window."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from evalkit.backends.interface import Capability, SetUp, Work, Workload
from evalkit.corpus.documents import Corpus
from evalkit.corpus.sources import open_corpus
from evalkit.errors import EvalkitError
from evalkit.measures.protocols import protocol_of
from evalkit.measures.tally import Tally
from evalkit.measures.walk import reading_of, rounds_of, walk
from evalkit.methods import NoMethod
from evalkit.methods.treatments import Treatment, Treatments
from evalkit.models.spec import DEFAULT_CTX, default_ctx
from evalkit.models.tokens import Reading, Tokenizer
from evalkit.options import WHOLE_DOCUMENTS, ScoreOptions
from evalkit.records.schema import Run, ScoreRecord, ScoreSettings
from evalkit.run import budget
from evalkit.run.lifecycle import Job, Measure, Round
from evalkit.run.session import Rehearsed, Session

_MOST_BYTES_A_TOKEN = 6
# The tokens of a text's longest document. A refusal tries many contexts, and must not tokenise the text for each.
_longest_documents: WeakKeyDictionary[Tokenizer, dict[tuple[str, Reading], int]] = WeakKeyDictionary()


def corpus_of(options: ScoreOptions) -> Corpus:
    """The text, with the protocol's default split and its way of cutting it into documents."""
    protocol = protocol_of(options)
    return open_corpus(options, protocol.view, protocol.split)


class Score(Measure[ScoreSettings, ScoreRecord]):
    """One record for each method and context."""

    kind = "score"

    def __init__(self, model: Any, tokenizer: Any, options: ScoreOptions, corpus: Corpus | None = None) -> None:
        """`corpus` stands in for the options' text. The text is opened first, because it fails faster than a model."""
        treatments, self._options = Treatments(options), options
        if evicting := next((each.cache for each in treatments if each.cache.evicts), None):
            raise EvalkitError(
                f"--cache {evicting.describe().method} evicts once, where a context ends and a question begins, and a "
                "window of text has no such place. Use it with `curve`, `needle` or `tasks`."
            )
        self._protocol = protocol = protocol_of(options)
        if options.stride and not protocol.has_stride:
            raise EvalkitError(f"The {options.protocol} protocol has disjoint chunks. Leave out --stride.")
        corpus = corpus or corpus_of(options)
        if options.protocol != "sliding":
            corpus.require("text", "token ids", purpose=f"the {options.protocol} protocol")
        options.refuse([] if corpus.has_unscored_parts else ["score_on"], "without chats or labelled ids")
        options.refuse([] if "chats" in corpus.kinds else ["chat"], "without chats or completions")

        self.session = Session(model, tokenizer, options, corpus)
        info = self.session.backend.info
        if options.chat == "yes" and not info.has_chat_template:
            raise EvalkitError("The tokenizer has no chat template. Leave out --chat.")
        self._tallies: dict[SetUp[ScoreSettings], Tally] = {}
        contexts = options.ctx or [default_ctx(info, options, protocol.largest_ctx)]
        windows: Any = [None] if protocol.in_pieces else contexts
        self.wanted, self.left_out = treatments.each(self._set_up, windows), treatments.left_out

    def rehearsed(self, changes: dict[str, Any]) -> Score:
        """The same model and text under other options, to ask whether those would fit."""
        model = Rehearsed(None, lambda _, __, options, ___: self.session.backend.with_options(options))
        return Score(model, None, self._options.model_copy(update=changes), self.session.corpus)

    def _set_up(self, treatment: Treatment, window: int | None) -> SetUp[ScoreSettings]:
        options, protocol, info, corpus = self._options, self._protocol, self.session.backend.info, self.session.corpus
        chat = (options.chat != "no" and info.has_chat_template) if "chats" in corpus.kinds else None
        stride = options.stride or protocol.default_stride(window or 0)
        if window and stride > window:
            raise EvalkitError(
                f"A stride of {stride} would skip text at a context of {window}. Use --stride {window} or less."
            )
        # Without a window, the longest input is the longest document. Counting it is slow, and does not always matter.
        length_matters = info.max_ctx is not None or treatment.method != NoMethod()
        longest = window or (self._longest_document(Reading(template=chat is not False)) + 1 if length_matters else 2)
        set_up = self.session.set_up(treatment, longest)

        own: dict[str, Any] = {"protocol": options.protocol, "ctx": window or WHOLE_DOCUMENTS, "stride": stride}
        own |= {"chat": chat, "score_on": options.score_on if corpus.has_unscored_parts else None}
        own["max_windows"] = options.limit if protocol.is_one_document else None
        if options.bos == "auto" and protocol.bos != "if used":
            own["bos"] = protocol.bos == "always" or info.adds_bos
        if options.bos == "auto" and chat:  # The template decides.
            own["bos"] = info.template_has_bos
        return SetUp(ScoreSettings(**dict(set_up.settings) | own), set_up.treatment)

    def _longest_document(self, reading: Reading) -> int:
        corpus, tokenizer = self.session.corpus, self.session.backend.tokenizer
        if not self.session.can_tokenise:
            return round(corpus.longest_bytes / budget.BYTES_A_TOKEN)
        known, key = _longest_documents.setdefault(tokenizer, {}), (corpus.sha256, reading)
        if key not in known:
            known[key] = max(max(tokenizer.count(chunk, reading)) for chunk in corpus.chunks(budget.CHUNK_BYTES))
        return known[key]

    def _longest_input(self, settings: ScoreSettings) -> int:
        """A window that is longer than every document needs only the memory of the longest."""
        corpus, window = self.session.corpus, settings.window
        if window and not self.session.can_tokenise:
            return window
        if window and (window <= DEFAULT_CTX or corpus.longest_bytes > _MOST_BYTES_A_TOKEN * window):
            # A template adds tokens to a chat, so that may have more of them than bytes.
            return window if "chats" in corpus.kinds else min(window, corpus.longest_bytes + 2)
        longest = self._longest_document(reading_of(settings)._replace(bos=False)) + 1
        return min(window or longest, longest)

    def runs(self, set_ups: list[SetUp[ScoreSettings]]) -> list[list[SetUp[ScoreSettings]]]:
        """Contexts under the same method share the model's loading, and windows that begin alike."""
        runs = (tuple(other for other in set_ups if other.treatment == set_up.treatment) for set_up in set_ups)
        return list(map(list, dict.fromkeys(runs)))

    def workloads(self, run: list[SetUp[ScoreSettings]], records: int = 0) -> list[tuple[Session, Workload]]:
        """`records` is how many records the budget must hold in memory. By default, one for each wanted set-up."""
        session, widest = self.session, max(run, key=lambda set_up: set_up.settings.window or 0)
        longest, strides = self._longest_input(widest.settings), [set_up.settings.stride for set_up in run]
        sizes = longest * session.ranks.size, strides, records or len(self.wanted)
        host_bytes = budget.for_scoring(session.corpus, session.backend.tokenizer, *sizes)
        workload = session.workload(widest, longest, host_bytes)
        if self._protocol.in_pieces:
            workload = replace(workload, needs=workload.needs | {Capability.PIECES}, piece=widest.settings.stride)
        return [(session, workload)]

    def jobs_of(self, run: list[SetUp[ScoreSettings]], scope: list[str], is_first: bool) -> list[Job]:
        ((session, workload),), settings = self.workloads(run), [set_up.settings for set_up in run]

        def rounds() -> Iterator[Round]:
            return ((requests, share) for _, requests, share in rounds_of(session, settings))

        return [Job(session, workload, scope, sum(map(self._rough_work, settings), Work()), rounds)]

    def _rough_work(self, settings: ScoreSettings) -> Work:
        """As if all documents were of one length."""
        corpus = self.session.corpus
        document = corpus.bytes / corpus.documents / budget.BYTES_A_TOKEN
        length = min(document, settings.window or document)
        windows = 1 + (document - length) / settings.stride
        return Work.of(length, document / windows) * min(windows, settings.max_windows or windows) * corpus.documents

    def measure(self, run: list[SetUp[ScoreSettings]], scope: list[str]) -> list[ScoreRecord]:
        ((session, workload),), settings = self.workloads(run), [set_up.settings for set_up in run]
        tallies, seconds = [Tally(each, session.text) for each in settings], [1e-9] * len(run)
        with session.running(workload, scope) as runner:
            for (document, place, window), done in walk(session, runner.score, settings):
                if window and done:
                    tallies[place].add(document, window, done.result.losses)
                    seconds[place] += done.seconds
                else:
                    tallies[place].begin(document)
            runs = [runner.describe_run(own / sum(seconds)) for own in seconds]
        self._tallies = dict(zip(run, tallies, strict=True))
        return [self.record(*parts, settings) for parts in zip(run, tallies, runs, strict=True)]

    def record(
        self, set_up: SetUp[ScoreSettings], tally: Tally, run: Run, together: list[ScoreSettings]
    ) -> ScoreRecord:
        return ScoreRecord(
            **self.header(set_up, run),
            settings=set_up.settings,
            metrics=tally.metrics(),
            documents=tally.documents.build(),
            document_names=self.session.corpus.names,
            blocks=tally.blocks(),
            shared_with_ctx=[other.ctx for other in together if other != set_up.settings],
        )

    def saved(self, set_up: SetUp[ScoreSettings]) -> None:
        tally = self._tallies.pop(set_up)
        if self.session.store:
            tally.save_losses(self.session.store.local(f"{self.records[set_up].key}.npy"))

    def renamed(self, stored: ScoreRecord) -> dict[str, Any]:
        return {"document_names": self.session.corpus.names}
