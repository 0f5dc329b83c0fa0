"""Endpoints: finding one, and using it."""

from __future__ import annotations

import asyncio
import json
import ssl
from typing import TYPE_CHECKING, Any

from llmjob import _batch
from llmjob._command import Error, flags, run
from llmjob._holds import Hold
from llmjob._questions import File

if TYPE_CHECKING:
    import openai
    from typing_extensions import Self


class Endpoint:
    """A running endpoint. Leaving its `with` block stops it, if `serve` started it without `detach`."""

    def __init__(self, name: str, hold: Hold | None = None) -> None:
        variables = json.loads(run("env", "--json", "--", name))
        self.name = name
        self.url: str = variables["OPENAI_BASE_URL"]
        self.api_key: str = variables["OPENAI_API_KEY"]
        self._certificates: str | None = variables.get("SSL_CERT_FILE")
        self._hold = hold
        self._was_held = hold is not None
        self._started_at = _started_at(self._status_by_name())

    def __repr__(self) -> str:
        return f"<llmjob.Endpoint {self.name} at {self.url}>"

    def __str__(self) -> str:
        """Its name, so that it can stand wherever one is taken."""
        return self.name

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        hold, self._hold = self._hold, None
        if hold:
            hold.release()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.__exit__)

    @property
    def model(self) -> str:
        """The name by which clients ask for its first model."""
        return str(self.status()["models"][0]["name"])

    def _trust(self) -> ssl.SSLContext:
        return ssl.create_default_context(cafile=self._certificates)

    def client(self, **options: Any) -> openai.OpenAI:
        """A client that goes through no proxy, and trusts the endpoint's certificate. `options` are its own."""
        import openai

        direct = openai.DefaultHttpxClient(trust_env=False, verify=self._trust())
        return openai.OpenAI(base_url=self.url, api_key=self.api_key, **{"http_client": direct, **options})

    def async_client(self, **options: Any) -> openai.AsyncOpenAI:
        """As `client`, for asyncio."""
        import openai

        direct = openai.DefaultAsyncHttpxClient(trust_env=False, verify=self._trust())
        return openai.AsyncOpenAI(base_url=self.url, api_key=self.api_key, **{"http_client": direct, **options})

    def _status_by_name(self) -> dict[str, Any]:
        return dict(json.loads(run("status", "--json", "--", self.name)))

    def status(self) -> dict[str, Any]:
        """What `llmjob status --json` prints."""
        status = self._status_by_name()
        if _started_at(status) != self._started_at:
            raise Error(f"this endpoint has ended, and a newer one is called {self.name}", "`connect` finds that one")
        return status

    def batch(self, source: Any, output: File | None = None, **options: Any) -> Any:
        """As `llmjob.batch`, on this endpoint."""
        self.status()
        return _batch.batch(source, output, endpoint=self.name, **options)

    def set(self, **changes: object) -> None:
        """Changes it, as `llmjob set` does. `wait` waits for the effect."""
        self.status()
        run("set", *flags(changes), "--", self.name)

    def wait(self, timeout: str | None = None) -> None:
        """Returns once it is ready."""
        self.status()
        run("wait", *flags({"timeout": timeout}), "--", self.name)

    def stop(self) -> None:
        """Releases its GPUs, unless another thread's `serve` still holds them.

        It raises if that cannot be confirmed, or if the endpoint had failed.
        """
        hold, self._hold = self._hold, None
        if hold:
            hold.release_for_thread()
            return
        status = self._status_by_name()
        if _started_at(status) == self._started_at and status["state"] != "ended" and not self._was_held:
            run("stop", "--", self.name)


def _started_at(status: dict[str, Any]) -> str:
    """It tells an endpoint from a later one of the same name."""
    return str(status["history"][0]["at"])


def connect(name: str | Endpoint | None = None) -> Endpoint:
    """An endpoint that is running, which is left running. The name may be left out if there is only one."""
    return Endpoint(json.loads(run("status", "--json", "--", *([str(name)] if name else [])))["name"])


def ls(**options: object) -> list[dict[str, Any]]:
    """What `llmjob ls --json` prints."""
    return list(json.loads(run("ls", "--json", *flags(options))))
