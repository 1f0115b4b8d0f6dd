"""What a method is. `docs/extending.md` shows how to write one."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

lazy from torch import nn

from evalkit.errors import EvalkitError
from evalkit.plugins import Plugin
lazy from evalkit.kernels.bands import Band

# The attribute under which a live model keeps its method and target, while it is inside `evalkit.extend`.
ACTIVE = "_evalkit_method"


class Target(NamedTuple):
    """The model that a method is resolved for, and the length that it is to read."""

    ctx: int
    trained_ctx: int | None  # None if the config does not say.
    rope: str | None  # transformers' name for its type of RoPE, such as "default". None if it has no RoPE.
    sliding_window: int | None = None  # Set if every layer has one, so that it has never seen a longer distance.
    reply: int = 0  # So many tokens may follow the `ctx` of a prompt.

    def require_rope(self, method: str) -> int:
        """Refuse a model that a method on RoPE cannot serve. Returns the trained length."""
        if self.rope is None:
            raise EvalkitError(
                f"{method} needs rotary position embeddings (RoPE) in a rotary module, and this model has none."
            )
        return self._require_trained(method)

    def longest_distance(self, method: str) -> int:
        """The trained length, or the window that every layer has if that is shorter."""
        return min(trained := self._require_trained(method), self.sliding_window or trained)

    def _require_trained(self, method: str) -> int:
        if self.trained_ctx is None:
            raise EvalkitError(f"{method} needs the trained length, which the config lacks. Give --trained-ctx.")
        return self.trained_ctx


class Method(Plugin):
    """A change to a model that needs no training. evalkit calls `resolve`, and then `install` on what that returns."""

    # `install` gets an ordinary F32 copy of the whole model. Without that need it gets the model that evalkit runs,
    # whose weights are out of reach. That saves the copy's memory, and `install` may then be called several times.
    needs_weights: ClassVar[bool] = True
    # The next two are promises about code that the method adds to the forward pass, such as hooks. A method that
    # only changes configs, buffers or weights needs neither.
    supports_cache: ClassVar[bool] = False  # Reading in pieces, through the cache, equals reading in one pass.
    supports_padding: ClassVar[bool] = False  # A position depends neither on later tokens nor on other rows.
    replaces_attention: ClassVar[bool] = False  # It sets its layers' `bands`: see `kernels/interface.py`.
    varies_with_length: ClassVar[bool] = False  # It makes RoPE depend on the length, so prompts are read in one pass.

    def resolve(self, target: Target) -> Self:
        """Fill in the settings that were left open, or raise `EvalkitError` for a model that it cannot serve."""
        return self

    def checked(self, target: Target) -> Self:
        """Called on what `resolve` returned, for the checks that a whole kind of method shares."""
        return self

    def resolved_for(self, target: Target) -> Method:
        with self.explaining_failures():
            if not isinstance(method := self.resolve(target), Method):
                raise EvalkitError("A method's `resolve` must return the method, as `self.with_settings(...)` does.")
            return method.checked(target)

    def calibrate(self, model: nn.Module, forward: Callable[..., Any], trained_ctx: int | None) -> Self:
        """With `replaces_attention`, a chance to watch the unchanged model in F32 before `install`."""
        return self

    @abstractmethod
    def install(self, model: nn.Module, trained_ctx: int | None) -> nn.Module | None:
        """Change the model in place. With `needs_weights`, it may return another model instead."""

    @property
    def has_effect(self) -> bool:
        """False where its settings leave the model as it is, as a scaling factor of 1 does."""
        return True

    def remark(self, target: Target) -> str | None:
        """What a reader of its result at this length must know. The length is 0 if it is not known."""
        return None if self.has_effect else "no effect at this length"

    @property
    def adds_users_code(self) -> bool:
        """Whether a user's code changes the model, so that only trying it can tell which fast paths still hold."""
        return self.is_users

    def expected_bands(self, own_window: int | None, trained_ctx: int | None) -> list[Band]:
        """What a layer will attend to, as far as that is known before the model is loaded. It sizes the cache."""
        return [Band(stop=own_window)]


class NoMethod(Method):
    """The unpatched model."""

    name = "none"
    needs_weights = False

    def install(self, model: nn.Module, trained_ctx: int | None) -> None:
        return None
