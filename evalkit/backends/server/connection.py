"""JSON over HTTP to one server, with time-outs and bounded retries. No message of its own names the address or key."""

import json
import logging
import os
import re
import time
import weakref
from threading import Event
from typing import Any

import httpx2

from evalkit.errors import EvalkitError
from evalkit.units import format_duration

log = logging.getLogger(__name__)

_BUSY = {408, 429, 502, 503, 504}  # Waiting may help.
_TRIES = 3  # Of a request that times out, or that fails inside the server.
_FIRST_PAUSE, _LONGEST_PAUSE, _CONNECT_SECONDS = 0.25, 15.0, 10.0
_PRIVATE = re.compile(r"\w+://\S+|(?<![\w.])(~|[A-Za-z]:)?[/\\][\w.-]+[/\\]\S+|\b[0-9]+(\.[0-9]+){3}\b")


class RefusedError(EvalkitError):
    """The server answered, with an error."""


class DeniedError(RefusedError):
    """It wants a key, or another one."""


class Connection:
    """It goes straight to the server. A proxy or redirect could take the key away, and a client logs addresses."""

    def __init__(self, address: str, key_variable: str | None, seconds: float) -> None:
        """`seconds` is the longest wait for an answer, and for a server that is busy or gone."""
        self.api, self._key, self._seconds = _api_of(address), _key_in(key_variable), seconds
        self.root = self.api.copy_with(path=self.api.path.removesuffix("v1/"))  # Where its own routes are.
        self.outages = 0
        self._has_answered, self._is_away, self.closed = False, False, Event()
        self._transport = httpx2.HTTPTransport(limits=httpx2.Limits(max_connections=None))
        weakref.finalize(self, self._transport.close)

    def close(self) -> None:
        """Also ends the retries of every thread."""
        self.closed.set()
        self._transport.close()

    def ask(self, url: httpx2.URL, body: dict[str, Any] | None = None) -> Any:
        deadline, pause, tries = None, _FIRST_PAUSE, 0
        while not self.closed.is_set():
            try:
                response = self._send(url, body)
            except httpx2.ReadTimeout:
                if (tries := tries + 1) == _TRIES:
                    raise EvalkitError(
                        f"The server gave no answer in {format_duration(self._seconds)}, {_TRIES} times. "
                        "Raise --timeout, or lower --concurrency."
                    ) from None
                continue
            except (httpx2.TransportError, httpx2.DecodingError) as error:
                fault = f"cannot be reached ({self._without_secrets(str(error)) or type(error).__name__})"
                if not self._has_answered:
                    raise EvalkitError(f"The server {fault}. Check its address, and that it runs.") from None
                self._note_outage(fault)
            else:
                self._has_answered, status = True, response.status_code
                if response.is_success:
                    self._is_away = False
                    return _content(response)
                fault = f"answers with status {status} ({self._reason(response)})"
                if status in (401, 403):
                    remedy = "Check the key" if self._key else "Put its key in a variable, and name that in --key-env"
                    raise DeniedError(f"The server {fault}. {remedy}.")
                if status not in _BUSY and (status != 500 or (tries := tries + 1) == _TRIES):
                    raise RefusedError(f"The server {fault}.")
                if status in (502, 503):  # A proxy may stand before it, or it is loading.
                    self._note_outage(fault)
                if (asked := response.headers.get("Retry-After", "")).isdecimal():
                    pause = max(pause, min(int(asked[:9]), self._seconds))
            if time.monotonic() > (deadline := deadline or time.monotonic() + self._seconds):
                raise EvalkitError(f"After {format_duration(self._seconds)}, the server still {fault}.")
            self.closed.wait(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        raise EvalkitError("The connection to the server was closed.")

    def _send(self, url: httpx2.URL, body: dict[str, Any] | None) -> httpx2.Response:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        limits = {"timeout": httpx2.Timeout(self._seconds, connect=_CONNECT_SECONDS).as_dict()}
        request = httpx2.Request("GET" if body is None else "POST", url, json=body, headers=headers, extensions=limits)
        response = self._transport.handle_request(request)
        try:
            response.read()
        finally:
            response.close()
        return response

    def _note_outage(self, fault: str) -> None:
        if not self._is_away:
            self._is_away, self.outages = True, self.outages + 1
            log.warning("The server %s. Trying again for up to %s.", fault, format_duration(self._seconds))

    def _reason(self, response: httpx2.Response) -> str:
        if 300 <= response.status_code < 400:
            return "a redirect, which is not followed"
        try:
            said = json.loads(response.content)
            said = said.get("error") or said.get("detail") or said
            said = said.get("message", said) if isinstance(said, dict) else said
        except ValueError, AttributeError:
            said = response.text if "<html" not in response.text.lower() else response.reason_phrase
        return self._without_secrets(str(said))

    def _without_secrets(self, text: str) -> str:
        for secret in filter(None, (self._key, self.api.netloc.decode())):
            text = text.replace(secret, "...")
        text = re.sub(rf"(?<!\w){re.escape(self.api.host)}(?!\w)", "...", _PRIVATE.sub("...", text))
        return "".join(filter(str.isprintable, " ".join(text.split())))[:300].rstrip(".")


def _content(response: httpx2.Response) -> Any:
    try:
        return json.loads(response.content)
    except ValueError:
        raise RefusedError("The server's answer is not JSON.") from None


def _api_of(address: str) -> httpx2.URL:
    """Where OpenAI's routes are. People also give the server alone, or one of those routes."""
    try:
        url = httpx2.URL(address.strip())
    except httpx2.InvalidURL:
        url = httpx2.URL()
    if not url.host or not 0 < (url.port or 80) < 2**16:
        raise EvalkitError("The server's address is not valid. Write it as in http://localhost:8080/v1.")
    if url.userinfo or url.query or url.fragment:
        raise EvalkitError("Give the server's address without a password or a query. A key goes by --key-env.")
    path = re.sub("(/chat)?/completions$|/models$", "", url.path.rstrip("/"))
    return url.copy_with(path=f"{path or '/v1'}/")


def _key_in(variable: str | None) -> str | None:
    """The variable's name is not repeated in a message: it may be the key itself, given by mistake."""
    if variable is None:
        return None
    key = os.environ.get(variable, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise EvalkitError("--key-env takes the name of an environment variable, and that one holds no key.")
    return key
