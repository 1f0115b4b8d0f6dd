import numpy as np

import evalkit


class Thirds(evalkit.PositionRule):
    """Near keys keep their positions, those further back lie three times closer, and the rest all at one distance."""

    name = "thirds"
    window: int = 256

    def regions(self, trained_ctx):
        window, far = self.window, 2 * trained_ctx - self.window
        return [
            evalkit.Region(stop=window),
            evalkit.Region(stop=far, query=lambda i: window + (i - window) / 3, key=lambda j: j / 3),
            evalkit.Region(query=lambda i: window + (far - window) / 3, key=np.zeros_like),
        ]
