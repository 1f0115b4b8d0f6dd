"""What a record says of a model, read from its structure and its tokenizer."""

from torch import nn

from evalkit.models.limits import configured_length, parameter_count, sliding_window, text_config, trained_length
from evalkit.models.rope import rope_type
from evalkit.models.tokens import Tokenizer
from evalkit.records.schema import ModelFacts


def read_facts(model: nn.Module, tokenizer: Tokenizer | None) -> ModelFacts:
    rope, positions = rope_type(model), configured_length(model)
    return ModelFacts(
        architecture=type(model).__name__,
        parameters=parameter_count(model),
        trained_ctx=trained_length(model),
        max_ctx=positions if rope is None and _has_position_table(model, positions) else None,
        rope=rope,
        sliding_window=sliding_window(model),
        remote_code=type(model).__module__.startswith("transformers_modules."),
        uses_bos=tokenizer is not None and tokenizer.uses_bos(),
        adds_bos=tokenizer is not None and tokenizer.adds_bos(),
        template_has_bos=tokenizer is not None and tokenizer.template_has_bos,
        quantization=_quantization(model),
        trained_on=getattr(text_config(model), "trained_on", None),
        has_chat_template=tokenizer is not None and bool(tokenizer.inner.chat_template),
    )


def _quantization(model: nn.Module) -> str | None:
    settings = getattr(getattr(model, "config", None), "quantization_config", None)
    if settings is None:
        return None
    described = settings if isinstance(settings, dict) else settings.to_dict()
    method = described.get("quant_method", "quantized")
    bits = 4 if described.get("load_in_4bit") else 8 if described.get("load_in_8bit") else described.get("bits")
    return f"{getattr(method, 'value', method)}" + (f" {bits}-bit" if bits else "")


def _has_position_table(model: nn.Module, length: int | None) -> bool:
    """A learned or precomputed table with a row for each position. Some keep a few spare rows."""
    if length is None:
        return False
    tables = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)] + list(model.buffers())
    sized_by_config = hasattr(text_config(model), "max_seq_len")  # MPT builds its ALiBi table on each call.
    return sized_by_config or any(0 <= size - length <= 4 for table in tables for size in table.shape)
