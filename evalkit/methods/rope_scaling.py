"""Methods that change RoPE's frequencies. transformers computes them: these only rewrite its settings."""

from typing import Annotated, Any, Self

from pydantic import Field

from evalkit.errors import EvalkitError
from evalkit.methods.interface import Method, Target
lazy from evalkit.models import rope


class RopeScaling(Method):
    """A subclass named after one of transformers' RoPE types needs no code."""

    needs_weights = False
    factor: Annotated[float, Field(ge=1, le=1e6)] | None = None  # By default, the wanted length over the trained one.

    @property
    def has_effect(self) -> bool:
        return self.factor != 1

    def resolve(self, target: Target) -> Self:
        trained = target.require_rope(self.name)
        if target.sliding_window and target.sliding_window <= trained:
            raise EvalkitError(
                f"{self.name} has no layer to extend: each sees only a sliding window of {target.sliding_window} "
                "tokens, at any length. Use --extend none, or a rule such as self-extend, which lifts the window."
            )
        if target.rope != "default":
            raise EvalkitError(
                f"The model's RoPE is already scaled ({target.rope}), and {self.name} would overwrite that."
            )
        return self.with_settings(factor=self.factor or max(1.0, target.ctx / trained))

    def install(self, model: Any, trained_ctx: Any) -> None:
        if not (scalable := rope.far_seeing_settings(model, trained_ctx)):
            raise EvalkitError(f"{self.name} would change no layer: all that have RoPE see only a sliding window.")
        for settings, width in scalable:
            settings.update(self.changes(settings["rope_theta"], width, trained_ctx))
        rope.apply_config(model, self.max_positions(trained_ctx))

    def changes(self, theta: float, width: int, trained: int) -> dict[str, Any]:
        """To the config's `rope_parameters`. `width` is the number of dimensions that rotate."""
        return {"rope_type": self.name, "factor": self.factor}

    def max_positions(self, trained: int) -> int:
        """The config's `max_position_embeddings`, which some of transformers' types read."""
        return trained


class Linear(RopeScaling):
    name = "linear"


class Ntk(RopeScaling):
    name = "ntk"

    def changes(self, theta: float, width: int, trained: int) -> dict[str, Any]:
        return {"rope_theta": theta * (self.factor or 1) ** (width / (width - 2))}


class DynamicNtk(RopeScaling):
    """It scales by each input's own length, so it acts with a factor of 1 too, which is its default."""

    name = "dynamic"
    varies_with_length = True

    @property
    def has_effect(self) -> bool:
        return True

    def remark(self, target: Target) -> str | None:
        return "no effect at this length" if 0 < target.ctx <= (target.trained_ctx or 0) else None

    def resolve(self, target: Target) -> Self:
        return super().resolve(target).with_settings(factor=self.factor or 1.0)


class Yarn(RopeScaling):
    name = "yarn"

    def changes(self, theta: float, width: int, trained: int) -> dict[str, Any]:
        return super().changes(theta, width, trained) | {"original_max_position_embeddings": trained}

    def max_positions(self, trained: int) -> int:
        return round(trained * (self.factor or 1))


class Llama3(Yarn):
    """With the two bounds that Llama 3.1 has: only frequencies that made under four turns are slowed."""

    name = "llama3"

    def changes(self, theta: float, width: int, trained: int) -> dict[str, Any]:
        return super().changes(theta, width, trained) | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
