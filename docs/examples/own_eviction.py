import evalkit


class Weighted(evalkit.Eviction):
    """Keeps the keys that add most to the last tokens' outputs: their attention, times their value's size."""

    name = "weighted"
    queries: int = 16

    def scores(self, context):
        return context.attention(self.queries).mean((1, 2)) * context.values.norm(dim=-1)
