"""Endpoints: starting one, finding one, and using it."""

from __future__ import annotations

import json
import os
import ssl
from typing import TYPE_CHECKING, Any

from llmjob._command import Command, Error, flags, run

if TYPE_CHECKING:
    import openai
    from typing_extensions import Self


class Endpoint:
    """A running endpoint. Leaving its `with` block stops it, if `serve` started it without `detach`."""

    def __init__(self, name: str, supervisor: Command | None = None) -> None:
        variables = json.loads(run("env", "--json", "--", name))
        self.name = name
        self.url: str = variables["OPENAI_BASE_URL"]
        self.api_key: str = variables["OPENAI_API_KEY"]
        self._certificates: str | None = variables.get("SSL_CERT_FILE")
        self._supervisor = supervisor
        self._started_at = _started_at(self._status_by_name())

    def __repr__(self) -> str:
        return f"<llmjob.Endpoint {self.name} at {self.url}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._supervisor:
            self.stop()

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

    def set(self, **changes: object) -> None:
        """Changes it, as `llmjob set` does. `wait` waits for the effect."""
        self.status()
        run("set", *flags(changes), "--", self.name)

    def wait(self, timeout: str | None = None) -> None:
        """Returns once it is ready."""
        self.status()
        run("wait", *flags({"timeout": timeout}), "--", self.name)

    def stop(self) -> None:
        """Releases its GPUs. It raises if that cannot be confirmed, or if the endpoint had failed."""
        supervisor, self._supervisor = self._supervisor, None
        if supervisor:
            supervisor.stop()
            supervisor.check()
            return
        status = self._status_by_name()
        if _started_at(status) == self._started_at and status["state"] != "ended":
            run("stop", "--", self.name)


def _started_at(status: dict[str, Any]) -> str:
    """It tells an endpoint from a later one of the same name."""
    return str(status["history"][0]["at"])


def serve(*models: str | os.PathLike[str], detach: bool = False, **options: object) -> Endpoint:
    """Serves models on any free port, and returns once they are ready.

    The GPUs are released at the end of a `with` block, by `stop`, or when the interpreter ends in any way.
    With `detach` or `unattended`, only `stop` and the endpoint's own time release them.
    """
    is_unattended = options.pop("unattended", False)
    detach = detach or bool(is_unattended)
    words = flags({"port": "auto", **options, "detach": detach or None, "unattended": is_unattended or None})
    command = Command("serve", *words, "--", *(os.fspath(model) for model in models))
    is_running = command.attend(until=lambda message: not detach and message.get("label") == "ready")
    try:
        if not is_running:
            return _wait_for(_named_by("url", command.output.strip()))
        command.carry_on()
        return Endpoint(_named_by("pid", command.process.pid), command)
    except BaseException:
        command.stop()
        raise


def _named_by(field: str, value: object) -> str:
    for status in ls():
        if status[field] == value:
            return str(status["name"])
    raise Error("the endpoint has ended already", "`llmjob ls --all` says why")


def _wait_for(name: str) -> Endpoint:
    endpoint = Endpoint(name)
    endpoint.wait()
    return endpoint


def connect(name: str | None = None) -> Endpoint:
    """An endpoint that is running, which is left running. The name may be left out if there is only one."""
    return Endpoint(json.loads(run("status", "--json", "--", *filter(None, [name])))["name"])


def ls(**options: object) -> list[dict[str, Any]]:
    """What `llmjob ls --json` prints."""
    return list(json.loads(run("ls", "--json", *flags(options))))
