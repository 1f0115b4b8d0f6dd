"""What `--extend`, `--cache` and `--weights` ask for together: every combination of their values."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from math import prod
from typing import Any

from evalkit.errors import EvalkitError
from evalkit.methods import parse_cache, parse_method
from evalkit.methods.caches import Cache, FullCache
from evalkit.methods.interface import Method, NoMethod
from evalkit.options import ModelOptions, Weights
from evalkit.plugins import split_settings

_MOST_TREATMENTS = 256


@dataclass(frozen=True)
class Treatment:
    """What is done to a model for one run. The default leaves it unchanged."""

    method: Method = field(default_factory=NoMethod)
    cache: Cache = field(default_factory=FullCache)
    weights: Weights | None = None

    @property
    def is_users(self) -> bool:
        return self.method.is_users or self.cache.is_users


@dataclass(frozen=True)
class _Value:
    """One value of a flag."""

    plugin: Any
    text: str = ""
    sweep: str | None = None  # The flag's whole text, if that lists several values of a setting.


class Treatments:
    """A value in a sweep that cannot work is named in `left_out`. Any other fault is raised."""

    def __init__(self, options: ModelOptions) -> None:
        self.left_out: list[str] = []
        methods, caches = self._values(options.extend, parse_method), self._values(options.cache, parse_cache)
        weights = [None if name == "saved" else name for name in dict.fromkeys(options.weights)]
        _require_few(len(weights) * len(methods) * len(caches))
        # Runs with the same weights follow each other, so that each rounding is made once.
        self._combinations = list(product(weights, methods, caches))

    def __iter__(self) -> Iterator[Treatment]:
        return (Treatment(method.plugin, cache.plugin, weights) for weights, method, cache in self._combinations)

    def each[T](self, make: Callable[[Treatment, Any], T], cases: Sequence[Any] = (None,)) -> list[T]:
        """What `make` gives for each treatment in each case, without repeats."""
        made, faults, working = list[T](), dict[str, EvalkitError](), set[str | None]()
        for (treatment, (_, *values)), case in product(zip(self, self._combinations, strict=True), cases):
            swept = [value for value in values if value.sweep]
            try:
                made.append(make(treatment, case))
                working.update(value.sweep for value in swept)
            except EvalkitError as error:
                if not swept:
                    raise
                faults = dict.fromkeys((str(value.sweep) for value in swept), error) | faults
                self._leave_out(" with ".join(value.text for value in swept), error)
        for sweep in faults.keys() - working:
            raise faults[sweep]
        return list(dict.fromkeys(made))

    def _values(self, given: Sequence[object], parse: Callable[[object], Any]) -> list[_Value]:
        values: list[_Value] = []
        for whole in (item for index, item in enumerate(given) if item not in given[:index]):
            if len(texts := expanded(whole)) == 1 or not split_settings(str(whole))[1]:
                values += [_Value(parse(text)) for text in texts]
                continue
            faults = []
            for text in texts:
                try:
                    values.append(_Value(parse(text), text, str(whole)))
                except EvalkitError as error:
                    faults.append(error)
                    self._leave_out(text, error)
            if len(faults) == len(texts):
                raise faults[0]
        return values

    def _leave_out(self, text: str, error: EvalkitError) -> None:
        if (line := f"Left out {text}. {error}") not in self.left_out:
            self.left_out.append(line)


def expanded(given: Any) -> list[Any]:
    """`yarn:factor=2,4` stands for two values of its flag, and so does `q8_0,q4_0`."""
    if not isinstance(given, str):
        return [given]
    name, listed = split_settings(given)
    if not listed:
        return [given] if ".py:" in given else given.split(",")
    settings: list[list[str]] = []
    for item in listed.split(","):
        if "=" in item or not settings or not item.strip():
            settings.append([item])
        elif re.fullmatch("0[0-9]+", item.strip()):
            raise EvalkitError(f"Commas separate values in {given!r}. Write 2048, not 2,048.")
        else:
            settings[-1].append(f"{settings[-1][0].partition('=')[0]}={item}")
    _require_few(prod(map(len, settings)))
    return [f"{name}:{','.join(chosen)}" for chosen in product(*settings)]


def is_sweep(options: ModelOptions) -> bool:
    return any(len(expanded(given)) > 1 for given in (*options.extend, *options.cache))


def _require_few(count: int) -> None:
    if count > _MOST_TREATMENTS:
        raise EvalkitError(f"These flags ask for {count:,} runs. Give one command at most {_MOST_TREATMENTS}.")
