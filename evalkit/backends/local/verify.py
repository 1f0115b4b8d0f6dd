"""Proves each fast path on a few tokens, against the model's own forward in F32, before it is used."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from evalkit.backends.local.body import Body, CacheSupport, FastPaths
from evalkit.backends.local.cache_methods import AttentionLayer, CacheLayout, layers_of
from evalkit.backends.local.devices import is_out_of_memory
from evalkit.backends.local.head import LogitTransform, head_name
from evalkit.backends.local.linear import Weight
from evalkit.backends.local.memory.plan import Plan
from evalkit.backends.local.memory.shape import Shape, Track, expanded_width
from evalkit.backends.local.own_forward import own_output
from evalkit.backends.local.patches import calls_foreign_code, edits_logits, foreign_code
from evalkit.backends.local.prefix_cache import PrefixCache, has_own_state, read_together
from evalkit.errors import EvalkitError, first_line
from evalkit.kernels.interface import has_users_attention, observing
from evalkit.methods.caches import Cache
from evalkit.methods.interface import ACTIVE, Method, NoMethod
from evalkit.models.internals import takes_custom_attention
from evalkit.models.limits import attends_in_chunks, decoder_layers, picks_keys
from evalkit.models.rope import rotary_modules
from evalkit.models.weights import Loaded, from_module, materialise

log = logging.getLogger(__name__)

# The reference reads 16 tokens. Fast paths are asked for those from the 7th on, with 4 more after them as padding.
_LENGTH, _FIRST, _EXTRA = 16, 6, 4
# Rounding alone reaches 1e-3 in Pythia, whose attention scores are huge.
_TOLERANCE = 5e-3
# A model that was cast to 16 bits has coarse RoPE frequencies, which the rebuilt one makes afresh.
_TOLERANCE_IF_CAST = 0.1
_IN_WORDS = {
    "attention": "evalkit's attention",
    "fuses": "fused feed-forward blocks",
    "skips_unscored": "skipping unscored positions",
    "batches": "batches",
    "pads": "padding and shared prefixes",
}


class Verifier:
    """After `verify`, the model to run is `loaded` with `method` installed, and it has `vocabulary` logits."""

    def __init__(
        self,
        loaded: Loaded,
        device: torch.device,
        tokens: int,
        trained: int | None,
        is_patched: Callable[[], bool] = bool,
        layer_devices: tuple[torch.device, ...] = (),
        keeping: tuple[Plan, dict[str, Weight]] | None = None,
    ) -> None:
        """Token ids are below `tokens`. `is_patched` says whether a user's method has changed transformers itself.

        Every weight is streamed, so that verifying fits any budget. Or `keeping` has a plan in F32 by which they are
        held, and the dictionary in which they are left for the run.
        """
        self.loaded, self._device, self._tokens, self._trained = loaded, device, tokens, trained
        self._is_patched = is_patched
        layers = len(decoder_layers(loaded.structure))
        streaming = Plan("f32", device, layer_devices, streamed_layers=layers, streamed_head=True)
        self._plan, self._weights = keeping[0] if keeping else streaming, keeping[1] if keeping else None
        self.layout: CacheLayout | None = None  # Set if evalkit's attention is used, and sees what a cache keeps.
        self.method: Method = NoMethod()
        self._observed: list[AttentionLayer] = []
        self._ids = torch.randint(tokens, (2, _LENGTH + _EXTRA), generator=torch.Generator().manual_seed(0))
        self._short = self._ids[:1, :_LENGTH]
        self._sequence = self._short[0].numpy().astype("int32")  # The same, as a cache reads it.
        self._detour = np.append(self._sequence[:_FIRST], self._sequence[:_EXTRA])  # It goes another way at `_FIRST`.

    def verify(
        self, method: Method, wants_cache: bool = False, generates: bool = False, shares_haystacks: bool = False
    ) -> FastPaths:
        """The fast paths that hold for this model under this method."""
        has_own_attention = has_users_attention(self.loaded.structure)
        own_code = "its own attention" if has_own_attention else foreign_code(self.loaded.structure)
        plain = FastPaths(keeps_attention=has_own_attention, has_users_code=bool(own_code) or method.adds_users_code)
        plain = self._take_first_reference(plain)
        own_code = own_code or ("its own attention" if plain.keeps_attention else None)
        if method != NoMethod():
            self.require_reachable(plain, method.describe().method)
        if method.replaces_attention:  # It lives in evalkit's attention, which is then part of the reference.
            plain, model = replace(plain, attention=True), self.loaded.structure
            if plain.keeps_attention or not takes_custom_attention(model) or self._fault(plain):
                name, kind = method.describe().method, type(model).__name__
                raise EvalkitError(f"{name} cannot be applied: evalkit's attention does not reproduce {kind}'s.")
            watched = self._rebuild(plain)
            method = method.calibrate(watched.module, watched.hidden, self._trained)
        barred: dict[str, str] = {}
        if method.adds_users_code:  # evalkit's own code is not verified here: the tests compare it with a plain form.
            plain, barred = self._with_users_method(plain, method)
        plain = replace(
            plain, depends_on_length=bool(own_code) or "pads" in barred or picks_keys(self.loaded.structure)
        )
        barred |= self._barred(plain, own_code)

        fast_paths = self._try_all(plain, barred)
        dropped = {words: barred[name] for name, words in _IN_WORDS.items() if barred.get(name)}
        if fast_paths.transform is None:
            dropped["the tiled head"] = "the model's head is not a plain linear layer with at most a scale and a cap"
        if wants_cache and "cache" in barred:
            dropped["the cache"] = barred["cache"]
        elif wants_cache:
            # Users' code in the forward may read transformers' cache, and must then find the keys there.
            may_store = fast_paths.attention and not own_code and "stores_keys" not in barred
            may_store &= not expanded_width(self.loaded.structure)  # Its own cache holds far less than attention sees.
            fast_paths = self._try_cache(fast_paths, may_store, dropped)
            if generates and fast_paths.stores_keys and fast_paths.cache is CacheSupport.REWINDS and fast_paths.batches:
                fast_paths = self._try_decoding_together(fast_paths, dropped)
            if shares_haystacks and fast_paths.decodes_together:
                fast_paths = self._try_branches(fast_paths, dropped)
            elif shares_haystacks and CacheSupport.NONE < fast_paths.cache < CacheSupport.REWINDS:
                fast_paths = self._try_snapshots(fast_paths, dropped)
        self.method = NoMethod() if method.needs_weights else method
        if fast_paths.attention and self._observed and not expanded_width(self.loaded.structure):
            self.layout = CacheLayout(self._observed, self._rebuild(fast_paths).module)
        by_reason = {why: [words for words in dropped if dropped[words] == why] for why in dropped.values()}
        return replace(fast_paths, dropped=tuple(f"{', '.join(names)}: {why}" for why, names in by_reason.items()))

    def require_reachable(self, fast_paths: FastPaths, name: str) -> None:
        if fast_paths.has_users_code and self._rebuild(fast_paths).runs_originals:
            raise EvalkitError(f"{name} cannot reach a model whose forward was replaced by a plain function.")

    def with_cache(self, fast_paths: FastPaths, cache: Cache, generates: bool) -> FastPaths:
        """After `verify`: refuses a `--cache` that could not act, and gives the fast paths that hold under it."""
        flag, kind = f"--cache {cache.describe().method}", type(self.loaded.structure).__name__
        if expanded_width(self.loaded.structure):
            raise EvalkitError(f"{flag} is for keys and values, and {kind} caches a latent form of them.")
        if not self.layout:
            raise EvalkitError(f"{flag} lives in evalkit's attention, which this {kind} does not run on.")
        self.require_reachable(fast_paths, flag)
        if (rounding := cache.rounding()) and rounding.group and not self.layout.keeps_more_than(rounding.group):
            raise EvalkitError(f"{flag} keeps the latest {rounding.group} tokens exact, and no layer sees more.")
        if cache.evicts and generates and not (fast_paths.stores_keys and fast_paths.cache >= CacheSupport.PIECES):
            raise EvalkitError(f"{flag} needs evalkit's own cache, read in pieces, which this {kind} cannot use.")
        if remark := cache.remark_on_heads(self.layout.head_widths):
            log.warning("%s: %s.", flag, remark)
        if fast_paths.branches and rounding and rounding.group:
            reason = "reading a haystack's questions together: the cache rounds keys in groups of tokens"
            return replace(fast_paths, branches=False, dropped=(*fast_paths.dropped, reason))
        return fast_paths

    def look_at_cache(self, fast_paths: FastPaths, kind: Cache) -> tuple[nn.Module, tuple[Track, ...] | None]:
        """After `verify`: the model with its method installed, and what evalkit's cache keeps for it, if that is used.

        A method may lift a window, keep keys twice, or make RoPE depend on the length.
        """
        cache = PrefixCache(body := self._rebuild(fast_paths), fast_paths, _LENGTH, _LENGTH)
        if self.layout:
            self.layout.install(kind, body.module)
        if cache.keys:
            cache.read(self._sequence[:2], 0)
        return body.module, Track.of(cache.keys) if cache.keys else None

    def _rebuild(self, fast_paths: FastPaths) -> Body:
        return Body(self.loaded, self._plan, fast_paths, self.method, self._trained, weights=self._weights)

    def _with_users_method(self, plain: FastPaths, method: Method) -> tuple[FastPaths, dict[str, str]]:
        """Install it, and make the result the reference. Also gives the fast paths that it has not promised to keep."""
        name, without_method = method.describe().method, self._expected
        if method.needs_weights:
            model = materialise(self.loaded, self._device).eval()
            with method.explaining_failures():
                returned = method.install(model, self._trained)
            if not isinstance(model := model if returned is None else returned, nn.Module):
                raise EvalkitError(
                    f"{name} must change the model in place or return a model, not a {type(model).__name__}."
                )
            self.loaded = Loaded(model, from_module(model), is_users=True)
        else:
            self.method = method
            model = self._rebuild(plain).module
        # A patch to transformers may sit in the model's own attention or after its head, so both must then run.
        is_patched = self._is_patched()
        plain = replace(plain, keeps_attention=plain.keeps_attention or is_patched or has_users_attention(model))
        plain = (
            self._take_first_reference(plain, not is_patched) if method.needs_weights else self._take_reference(plain)
        )

        if not calls_foreign_code(partial(self._rebuild(plain).hidden, self._short)):
            if without_method.shape == self._expected.shape and torch.allclose(without_method, self._expected, 0, 0):
                log.warning("%s adds no code to the forward pass, and left a short input's output as it was.", name)
            return plain, {}
        reason = "the method adds code to the forward pass, and has no `supports_{} = True`"
        barred = {} if method.supports_cache else {"cache": reason.format("cache")}
        barred |= {} if method.replaces_attention else {"stores_keys": ""}
        if not method.supports_padding:
            barred |= dict.fromkeys(("skips_unscored", "batches", "pads"), reason.format("padding"))
        if method.needs_weights and not (method.supports_cache or method.supports_padding):
            barred["attention"] = barred["pads"]  # With no promise at all, it may also edit the attention mask.
        return plain, barred

    def _take_first_reference(self, plain: FastPaths, may_stub_head: bool = True) -> FastPaths:
        """The same as `_take_reference`, for a new model. A user's model object is also compared with its copy."""
        model = self.loaded.structure
        stubs_head = may_stub_head and head_name(model) is not None
        # A model that multiplies by its table itself would get NaN from one that is read by rows.
        reads_rows = isinstance(model, PreTrainedModel)
        plain = self._take_reference(replace(plain, stubs_head=stubs_head, reads_rows=reads_rows))
        return self._hold_to_original(plain) if self.loaded.is_users and not hasattr(model, ACTIVE) else plain

    def _take_reference(self, plain: FastPaths) -> FastPaths:
        """Keep the plain copy's output as what is expected, and settle how its table and its head can be used."""
        self._expected = _output(body := self._rebuild(plain), self._short)
        if plain.reads_rows and self._expected.isnan().any():
            return self._take_reference(replace(plain, reads_rows=False))
        if body.stub and not self._stub_will_do(body):
            return self._take_reference(replace(plain, stubs_head=False))
        if not self._expected.isfinite().all():
            raise EvalkitError("The model's output is not finite. Its weights may hold NaN or infinity.")
        found = _find_transform(body, self.loaded.structure) if body.stub else (None, self._expected.shape[-1])
        transform, self.vocabulary = found
        return replace(plain, transform=transform)

    def _stub_will_do(self, body: Body) -> bool:
        """Some forwards never call their head, but multiply by its weight. And users' code must see the real logits."""
        head, models = head_name(self.loaded.structure) or "", (self.loaded.structure, body.module)
        is_in_place = body.stub is not None and body.stub.was_called and body.module.get_submodule(head) is body.stub
        return is_in_place and not any(edits_logits(model, head) for model in models)

    def _hold_to_original(self, plain: FastPaths) -> FastPaths:
        """The fast paths are held to the rebuilt model, so first hold that to the object that the user gave."""
        model = self.loaded.structure
        head = head_name(model) if plain.stubs_head else None
        try:
            original = own_output(model, head, self._short, plain.has_users_code).to(self._expected)
        except Exception as error:  # Such as a kernel that takes only 16 bits, or weights that are spread over devices.
            log.warning("The model's own forward fails in F32 (%s), so its copy is not held to it.", first_line(error))
            log.debug("Its error:", exc_info=error)
            return plain
        buffers = (buffer for module in rotary_modules(model) for buffer in module.buffers())
        tolerance = _TOLERANCE_IF_CAST if any(buffer.element_size() == 2 for buffer in buffers) else _TOLERANCE
        if not _close(self._expected, original, tolerance):
            plain = self._take_reference(replace(plain, keeps_attention=True))
        if not _close(self._expected, original, tolerance):
            raise EvalkitError(
                f"evalkit's copy of this {type(model).__name__} does not give what the model itself gives. Some of its "
                "code may be random, keep state, or depend on which object it runs in. Remove that, or save the model."
            )
        return plain

    def _barred(self, plain: FastPaths, own_code: str | None) -> dict[str, str]:
        """Fast paths that a few tokens cannot prove, each with the reason.

        The reason is empty, and so not shown, where the model has nothing to gain from the fast path.
        """
        model, barred = self.loaded.structure, dict[str, str]()
        if own_code:
            reason = f"the model has {own_code}, which may depend on the length"
            barred |= dict.fromkeys(("skips_unscored", "pads"), reason)
        # Sparse attention keeps the keys that score highest, but only in inputs longer than these checks'. Which of two
        # equal keys it keeps depends on the length of the pass, which padding, a batch or a cache would change.
        if picks_keys(model):
            barred |= dict.fromkeys(("batches", "pads", "cache"), "the model's attention is sparse")
        if plain.keeps_attention:
            barred["attention"] = "the model is set to an attention function of its own"
        elif not takes_custom_attention(model):
            has_attention = any("Attention" in type(module).__name__ for module in model.modules())
            barred["attention"] = "the model does not use transformers' attention interface" if has_attention else ""
        return barred

    def _try_all(self, plain: FastPaths, barred: dict[str, str]) -> FastPaths:
        """All at once, which usually holds. If not, one at a time, and those that fail are added to `barred`."""
        wanted: dict[str, Any] = {name: True for name in _IN_WORDS if name not in barred}
        failed = self._fault(fast_paths := replace(plain, **wanted))
        # If tokens that were added at the end changed no earlier output, the model is causal and needs no such test.
        if failed or not fast_paths.pads:
            self._require_causal(self._rebuild(plain))
        if failed:
            fast_paths = plain
            for name in wanted:
                if reason := self._fault(tried := replace(fast_paths, **{name: wanted[name]})):
                    barred[name] = reason
                else:
                    fast_paths = tried
        return fast_paths

    def _fault(self, fast_paths: FastPaths) -> str | None:
        ids = self._ids[: 2 if fast_paths.batches else 1, : None if fast_paths.pads else _LENGTH]
        expected = self._expected[0, _FIRST:]

        def run() -> Tensor:
            body = self._rebuild(fast_paths)
            with observing() as calls:
                hidden = body.hidden(ids, _FIRST)
            self._observed = layers_of(calls, body.module) or self._observed
            return hidden[0, : len(expected)]

        return _fault(run, expected)

    def _require_causal(self, body: Body) -> None:
        changed = self._short.clone()
        changed[:, -_EXTRA:] = (changed[:, -_EXTRA:] + 1) % self._tokens
        if not _close(body.hidden(changed)[0, :-_EXTRA], self._expected[0, :-_EXTRA]):
            raise EvalkitError(
                f"{type(body.module).__name__} sees the future: changing the last tokens changed its earlier "
                "predictions, so its loss would mean nothing. Give a causal language model."
            )

    def _try_cache(self, fast_paths: FastPaths, may_store: bool, dropped: dict[str, str]) -> FastPaths:
        """The best support that holds. Why a better one does not is added to `dropped`."""
        if has_own_state(self.loaded.structure):  # It defines what reading in pieces means: there is nothing to check.
            return replace(fast_paths, cache=CacheSupport.PIECES)
        body, tokens = self._rebuild(fast_paths), self._sequence

        def read_in_pieces(cache: PrefixCache, detours: bool) -> Tensor:
            cache.read(tokens[:-_EXTRA], 0)
            if detours:  # The next call must undo this one.
                cache.read(self._detour, _FIRST)
            return cache.read(tokens, _LENGTH - _EXTRA)

        for support in (CacheSupport.REWINDS, CacheSupport.PIECES, CacheSupport.TOKENS):
            faults: list[str] = []
            for stores_keys in (True, False) if may_store else (False,):
                tried = replace(fast_paths, cache=support, stores_keys=stores_keys)
                cache = PrefixCache(body, tried, _LENGTH, _LENGTH)
                read = partial(read_in_pieces, cache, detours=support is CacheSupport.REWINDS)
                if fault := _fault(read, self._expected[0, -_EXTRA:]):
                    faults.append(fault)
                    continue
                dropped |= {"evalkit's cache": faults[0]} if faults else {}
                is_blind_to_cuts = support >= CacheSupport.PIECES and not fast_paths.depends_on_length
                return replace(tried, chunks=is_blind_to_cuts)
            dropped["rewinding the cache"] = faults[-1]
        dropped["the cache"] = dropped.pop("rewinding the cache")
        return fast_paths

    def _try_decoding_together(self, fast_paths: FastPaths, dropped: dict[str, str]) -> FastPaths:
        """Two rows of different lengths, the second on a copy of the first's cache."""
        cache = PrefixCache(self._rebuild(fast_paths), fast_paths, _LENGTH, _LENGTH)
        tokens, lengths = self._sequence, [_FIRST, _LENGTH]

        def decode() -> Tensor:
            cache.read(tokens, 0)
            rows = zip([cache, cache.fork(tokens)], lengths, strict=True)
            return read_together(cache.body, [(each, tokens[:length], length - 1) for each, length in rows])

        if fault := _fault(decode, torch.stack([self._expected[0, length - 1] for length in lengths])):
            dropped["decoding in batches"] = fault
        return replace(fast_paths, decodes_together=not fault and not fast_paths.depends_on_length)

    def _try_snapshots(self, fast_paths: FastPaths, dropped: dict[str, str]) -> FastPaths:
        """Some models keep state in their modules, where a copy of the cache misses it."""
        model, tokens = self.loaded.structure, self._sequence
        cache = PrefixCache(self._rebuild(fast_paths), fast_paths, _LENGTH, _LENGTH)

        def read() -> Tensor:
            cache.snapshot(tokens[:_FIRST])
            for _ in range(2):  # The second would see what the first did to the copy.
                cache.read(self._detour, _FIRST)
            return cache.read(tokens, _FIRST)

        # Where the state holds all the keys too, a copy of it would break the budget.
        is_large = has_own_state(model) or (not fast_paths.stores_keys and Shape.of(model).tracks)
        if fault := "its state is too large to copy" if is_large else _fault(read, self._expected[0, _FIRST:]):
            dropped["reading a haystack once for all its questions"] = fault
        return replace(fast_paths, snapshots=not fault)

    def _try_branches(self, fast_paths: FastPaths, dropped: dict[str, str]) -> FastPaths:
        """The reference's last tokens as a branch, after one of other tokens that it must not see."""
        cache = PrefixCache(self._rebuild(fast_paths), fast_paths, _LENGTH, _LENGTH)
        tokens = self._sequence

        def read() -> Tensor:
            cache.read(tokens[:_FIRST], 0)
            other, own = cache.branches(2)
            return read_together(cache.body, [(other, self._detour, _FIRST), (own, tokens, _FIRST)])[_EXTRA:]

        # A mask that is more than a window, such as one of chunks, may show that only on long inputs.
        fault = "its attention goes by chunks" if attends_in_chunks(self.loaded.structure) else None
        if fault := fault or _fault(read, self._expected[0, _FIRST:]):
            dropped["reading a haystack's questions together"] = fault
        return replace(fast_paths, branches=not fault)


def _fault(run: Callable[[], Tensor], expected: Tensor) -> str | None:
    """Why a fast path does not hold; None if it does. Records keep this, so it quotes no error's text."""
    try:
        return None if _close(run(), expected) else "it changed the model's output"
    except Exception as error:
        if is_out_of_memory(error):  # That says nothing about the fast path.
            raise
        log.debug("A fast path failed.", exc_info=error)
        cause = error.__cause__ if isinstance(error, EvalkitError) and error.__cause__ else error
        return "the model is beyond it" if isinstance(cause, EvalkitError) else f"it raised {type(cause).__name__}"


def _output(body: Body, ids: Tensor) -> Tensor:
    output = body.hidden(ids)
    if output.ndim != 3 or output.shape[:2] != ids.shape:
        raise EvalkitError(
            f"The model gave an output of shape {list(output.shape)} for token ids of shape {list(ids.shape)}. "
            "It must give logits for every position: [batch, length, vocabulary]."
        )
    return output


def _close(got: Tensor, expected: Tensor, tolerance: float = _TOLERANCE) -> bool:
    # Measured against how much the positions differ. A large part that they all share would hide an error.
    spread = (expected - expected.mean(-2, keepdim=True)).norm()
    return got.shape == expected.shape and bool((got - expected).norm() <= tolerance * spread)


def _find_transform(body: Body, model: nn.Module) -> tuple[LogitTransform | None, int]:
    """Feed known logits through what follows the head, and see whether a scale and a cap explain the result.

    They span a wide range, so a cap shows even in a model whose own logits are too small to feel it.
    """
    head = model.get_submodule(head_name(model) or "")
    assert isinstance(head.weight, Tensor)
    vocabulary = len(head.weight)
    ramp = torch.linspace(-200, 200, vocabulary, device=body.plan.device)
    given = torch.stack([torch.full_like(ramp, 2.0**-20), torch.full_like(ramp, 2.0**40), ramp, ramp.flip(0)])
    got = body.after_head(given.clone()).float()
    if got.shape != given.shape or type(head) is not nn.Linear:
        return None, got.shape[-1]
    scale, ceiling = float(got[0, 0]) * 2**20, float(got[1, 0])
    transform = LogitTransform(scale, ceiling if ceiling < 2**20 else None)
    explained = scale > 0 and ceiling > 0 and torch.allclose(transform.apply_(given[2:]), got[2:], rtol=1e-5, atol=1e-5)
    return (transform if explained else None), vocabulary
