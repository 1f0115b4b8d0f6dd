"""What methods and tasks have in common: settings that a command line can give, and a name that a record can keep."""

import re
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from difflib import get_close_matches
from typing import Annotated, Any, ClassVar, Literal, Self, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from evalkit import usercode
from evalkit.errors import EvalkitError, first_line
from evalkit.records.privacy import WITHHELD, public_argument
from evalkit.records.schema import Extension, digest


class Plugin(BaseModel):
    """A method or a task. Its fields are its settings, as `group` is in `--extend self-extend:group=8`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True, defer_build=True)

    name: ClassVar[str] = ""  # A built-in one is chosen by it. For a user's, it is the default label.
    label: Annotated[str, Field(pattern=r"^[^,\x00-\x1f]{1,60}$")] | None = None  # What tables and plots call it.
    _reference: str | None = None  # `file.py:name`, if it was loaded from a user's file.

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as invalid:
            raise EvalkitError(f"{self.name or type(self).__name__}, {first_line(invalid)}.") from invalid

    @classmethod
    def __pydantic_init_subclass__(cls, **_: Any) -> None:
        class_variables = {name for base in cls.__mro__[1:] for name in getattr(base, "__class_vars__", ())}
        if clashes := cls.model_fields.keys() & class_variables:
            raise EvalkitError(f"In {cls.__name__}, write `{min(clashes)} = ...` without a type: it is no setting.")

    @property
    def is_users(self) -> bool:
        """Users' code can change in ways that no hash shows, so its results are never reused."""
        return self._reference is not None or not type(self).__module__.startswith("evalkit.")

    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in self if name != "label" and value is not None}

    def with_settings(self, **settings: Any) -> Self:
        """A copy with these changed. The object itself is frozen."""
        return self.model_copy(update=dict(type(self)(**dict(self) | settings)))

    def describe(self) -> Extension:
        """As a record names it. Records get published, so it has no folder and no setting that may be a secret."""
        kind, settings = type(self), self.settings()
        if not self.is_users:
            return Extension(method=self.name, **settings)
        withheld = {name: repr(value) for name, value in settings.items() if not self._is_harmless(name, value)}
        code = usercode.code_hash(self._reference) if self._reference else usercode.class_hash(kind)
        return Extension(
            method=usercode.without_folders(self._reference) if self._reference else kind.__name__,
            code=digest(code, withheld) if withheld else code,  # Rows that differ only in these must stay apart.
            settings=settings | dict.fromkeys(withheld, WITHHELD) or None,
            label=self.label or vars(kind).get("name"),
        )

    def _is_harmless(self, name: str, value: Any) -> bool:
        field = type(self).model_fields.get(name)
        is_choice = field is not None and get_origin(field.annotation) is Literal
        is_plain = isinstance(value, int | float | str)
        return is_plain and (is_choice or WITHHELD not in public_argument(f"{name}={value}"))

    def explaining_failures(self) -> AbstractContextManager[None]:
        """Put it round each call into the plugin, so that an error in a user's code becomes one message."""
        return usercode.explained(self._reference or type(self).__name__) if self.is_users else nullcontext()

    @classmethod
    def from_text(cls, listed: str, flag: str, reference: str | None = None) -> Self:
        """`listed` is settings as a command line has them: `group=8,window=1k`. `flag` names them in messages."""
        takes = [name for name in cls.model_fields if reference or name != "label"]
        settings: dict[str, str] = {}
        for item in listed.split(",") if listed else []:
            name, equals, value = (part.strip() for part in item.partition("="))
            if not equals or name in settings or not (name in takes or cls.model_config["extra"] == "allow"):
                raise EvalkitError(f"{item!r} does not fit {flag}, which takes {', '.join(takes) or 'no settings'}.")
            settings[name] = value
        plugin = cls(**settings)
        plugin._reference = reference
        return plugin


def split_settings(given: str) -> tuple[str, str]:
    """A flag's value as its name, or `file.py:name`, and its settings."""
    parts = re.fullmatch(r"(.*?\.py:[^:]*|[^:]*)(?::(.*))?", given, re.DOTALL)
    assert parts
    return parts[1], parts[2] or ""


def choose[AnyPlugin: Plugin](
    given: object, flag: str, base: type[AnyPlugin], built_in: Mapping[str, type[AnyPlugin]], for_functions: Any = None
) -> AnyPlugin:
    """The plugin that a flag names: `NAME[:SETTINGS]` or `file.py:Class[:SETTINGS]`, or in Python the object itself.

    `for_functions` makes a plugin's class from a plain function, where the flag takes those too.
    """
    if isinstance(given, base):
        return given
    if not isinstance(given, str):
        raise EvalkitError(f"{flag} takes a name or an evalkit.{base.__name__}, not a {type(given).__name__}.")
    name, listed = split_settings(given)
    if ".py:" in name:
        found: Any = usercode.load_function(name)
        if not isinstance(found, type) and for_functions:
            found = for_functions(found)
        if not (isinstance(found, type) and issubclass(found, base)):
            raise EvalkitError(f"{name} is no subclass of evalkit.{base.__name__}, which {flag} needs.")
        with usercode.explained(name):
            return found.from_text(listed, f"{flag} {name}", name)
    name, listed = name.strip().lower(), listed.strip().lower()
    if name not in built_in:
        close = get_close_matches(name, built_in, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"Choose {', '.join(built_in)} or a file of your own."
        raise EvalkitError(f"Unknown {base.__name__.lower()} {given!r}. {hint}")
    return built_in[name].from_text(listed, f"{flag} {name}")
