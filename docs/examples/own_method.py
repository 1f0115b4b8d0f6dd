import math

import evalkit


class SlowRope(evalkit.Method):
    """Slows the RoPE frequencies that made fewer than `turns` turns in the trained length, and keeps the others."""

    name = "slow-rope"
    needs_weights = False
    turns: float = 2
    factor: float | None = None

    def resolve(self, target):
        trained = target.require_rope(self.name)
        return self.with_settings(factor=self.factor or max(1, target.ctx / trained))

    def install(self, model, trained_ctx):
        for name, frequencies in model.named_buffers():
            if name.endswith("inv_freq"):
                frequencies[frequencies * trained_ctx < 2 * math.pi * self.turns] /= self.factor
