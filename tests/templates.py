"""Small chat templates with the shapes of the most used families': their marks, and what they do round an answer."""

from tests.tiny import tiny_tokenizer


def _turns(opening, closing, prompt, start="", answer_lead=""):
    """`opening` has ROLE where the role's name goes."""
    before, _, after = opening.partition("ROLE")
    lead = f"{{{{ {answer_lead!r} if m.role == 'assistant' }}}}"
    turn = f"{{{{ {before!r} ~ m.role ~ {after!r} }}}}{lead}"
    ending = f"{{% if add_generation_prompt %}}{{{{ {before + 'assistant' + after!r} }}}}{prompt}{{% endif %}}"
    return f"{start}{{% for m in messages %}}{turn}{{{{ m.content | trim ~ {closing!r} }}}}{{% endfor %}}{ending}"


_CHATML = "<|im_start|>ROLE\n", "<|im_end|>\n"
_EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
_UNLESS_THINKING = f"{{% if enable_thinking is false %}}{{{{ {_EMPTY_THOUGHT!r} }}}}{{% endif %}}"
_DATE = "{% if strftime_now is defined %}Today: {{ strftime_now('%d %b %Y') }}{% endif %}"
MARKS = [
    *("<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<start_of_turn>"),
    *("<end_of_turn>", "[INST]", "[/INST]", "<|start|>", "<|channel|>", "<|message|>", "<|end|>"),
]

# By family: the template, and what must stand just before an answer's first word.
TEMPLATES = {
    "llama 3": (
        _turns("<|start_header_id|>ROLE<|end_header_id|>\n\n", "<|eot_id|>", "", "{{ bos_token }}" + _DATE),
        "assistant<|end_header_id|>\n\n",
    ),
    "qwen 2.5": (_turns(*_CHATML, "", "<|im_start|>system\nBe brief.<|im_end|>"), "<|im_start|>assistant\n"),
    "qwen 3": (_turns(*_CHATML, _UNLESS_THINKING, "", _EMPTY_THOUGHT), "assistant\n" + _EMPTY_THOUGHT),
    "smollm 3": (_turns(*_CHATML, _UNLESS_THINKING, _DATE, _EMPTY_THOUGHT), "assistant\n" + _EMPTY_THOUGHT),
    "olmo": (_turns(*_CHATML, "<think>"), "assistant\n<think></think>\n\n"),
    "deepseek's distillations": (
        _turns("<|ROLE|>", "</s>", "{{ '<think>\\n' }}", "{{ bos_token }}"),
        "<|assistant|>" + _EMPTY_THOUGHT,
    ),
    "phi": (_turns("<|ROLE|>\n", "<|end|>\n", ""), "<|assistant|>\n"),
    "gpt-oss": (
        "<|start|>system<|message|>" + _DATE + "<|end|>{% for m in messages %}<|start|>{{ m.role }}"
        "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endfor %}"
        "{{ '<|start|>assistant' if add_generation_prompt }}",
        "<|start|>assistant<|channel|>final<|message|>",
    ),
    "gemma": (
        "{{ bos_token }}{% for m in messages %}{{ raise_exception('No system turn') if m.role == 'system' }}"
        "<start_of_turn>{{ 'model' if m.role == 'assistant' else 'user' }}\n{{ m.content | trim }}<end_of_turn>\n"
        "{% endfor %}{{ '<start_of_turn>model\n' if add_generation_prompt }}",
        "<start_of_turn>model\n",
    ),
    "mistral": (
        "{{ bos_token }}{% for m in messages %}"
        "{{ '[INST] ' ~ m.content ~ '[/INST]' if m.role == 'user' else ' ' ~ m.content ~ eos_token }}{% endfor %}",
        "[/INST] ",
    ),
    "only parts, as for pictures": (
        "{% for m in messages %}{{ m.role }}: {% for part in m.content %}{{ part['text'] }}{% endfor %}<|end|>\n"
        "{% endfor %}{{ 'assistant:' if add_generation_prompt }}",
        "assistant: ",
    ),
}


def tokenizer_of(family):
    tokenizer = tiny_tokenizer(chat_template=TEMPLATES[family][0])
    tokenizer.add_tokens([mark for mark in MARKS if mark in tokenizer.chat_template], special_tokens=True)
    return tokenizer
