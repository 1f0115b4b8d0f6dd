"""The table of Maykeye's BakaLLM project, beside what evalkit measures at the same settings."""

from typing import NamedTuple

from evalkit.models.names import short_name
from evalkit.outdated import why_outdated
from evalkit.records.schema import BaseRecord, ScoreRecord
from evalkit.report.describe import precision
from evalkit.report.table import Table


class Published(NamedTuple):
    source: str
    ctx: int
    dtype: str
    loss: float


_BAKALLM = [
    Published("EleutherAI/pythia-14m-deduped", 2048, "f32", 4.3343),
    Published("EleutherAI/pythia-70m-deduped", 2048, "f32", 3.5699),
    Published("EleutherAI/pythia-160m-deduped", 1024, "f32", 3.1113),
    Published("EleutherAI/pythia-160m-deduped", 2048, "f32", 3.0813),
    Published("EleutherAI/pythia-1b-deduped", 2048, "f32", 2.4778),
    Published("cerebras/Cerebras-GPT-111M", 2048, "f32", 3.5955),
    Published("cerebras/Cerebras-GPT-256M", 2048, "f32", 3.2286),
    Published("openai-community/gpt2", 1024, "f32", 3.1929),
    Published("openlm-research/open_llama_3b", 2048, "bf16-native", 1.9555),
    Published("openlm-research/open_llama_7b", 1024, "bf16-native", 1.8960),
    Published("cerebras/btlm-3b-8k-base", 2048, "bf16-native", 2.1689),
    Published("mistralai/Mistral-7B-v0.1", 1024, "bf16-native", 1.6808),
]
_NOTE = (
    "Published figures are from Maykeye's BakaLLM project: the mean of window means on WikiText-103 validation. "
    "An empty Reproduced cell means that evalkit has no such run here. The weights named pythia-14m were replaced "
    "on 2026-02-27; by their model card, those behind the published figure are now pythia-14m-deduped. The larger "
    "models saw a BOS only in an article's first window, so evalkit's figures for them may be a little lower."
)


def _matches(record: ScoreRecord, row: Published) -> bool:
    text, settings = record.text, record.settings
    return (
        (record.model.source.lower(), record.model.tokenizer) == (row.source.lower(), None)
        and (record.model.asked_revision, why_outdated(record)) == (None, None)
        and (text.name, text.split, text.limit) == ("wikitext-103", "validation", None)
        and (settings.protocol, settings.ctx, settings.stride) == ("sliding", row.ctx, row.ctx // 2)
        and (settings.dtype, settings.bos, settings.is_unchanged) == (row.dtype, record.model.uses_bos, True)
    )


def published(records: list[ScoreRecord]) -> Table | None:
    """None unless some record was run at the settings of a published row."""
    found = [next((record for record in records if _matches(record, row)), None) for row in _BAKALLM]
    if not any(found):
        return None
    rows = [
        {
            "Model": short_name(row.source),
            "Context": row.ctx,
            "Precision": precision(record.model, record.settings) if record else row.dtype.split("-")[0].upper(),
            "Published": row.loss,
            "Reproduced": record.metrics.window_mean_loss if record else None,
            "Loss per token": record.metrics.loss if record else None,
        }
        for row, record in zip(_BAKALLM, found, strict=True)
    ]
    formats = {"Context": "d", "Published": ".4f", "Reproduced": ".4f", "Loss per token": ".4f"}
    behind_rows: list[list[BaseRecord]] = [[record] if record else [] for record in found]
    return Table("published", "Published and reproduced", _NOTE, rows, dict(formats), behind_rows)
