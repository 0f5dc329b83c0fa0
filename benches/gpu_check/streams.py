"""Streamed chats, over a port or a unix socket."""

from __future__ import annotations

import json
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

TIMEOUT_SECONDS = 120


def connect(address: str) -> HTTPConnection:
    if not address.startswith("/"):
        return HTTPConnection(address, timeout=TIMEOUT_SECONDS)
    connection = HTTPConnection("localhost")
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.settimeout(TIMEOUT_SECONDS)
    connection.sock.connect(address)
    return connection


def stream(address: str, tokens: int, prompt: str = "go") -> Iterator[str]:
    """The pieces of one answer. It raises unless the answer ends at its limit, and under one id."""
    request = {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens, "temperature": 0, "stream": True}
    ids = set()
    reason = None
    with closing(connect(address)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(request), {"content-type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(f"status {response.status}: {response.read().decode()}")
        for line in response:
            if not line.startswith(b"data: {"):
                continue
            event = json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                raise RuntimeError(f"the stream failed: {event['error']}")
            ids.add(event["id"])
            for choice in event["choices"]:
                reason = choice["finish_reason"] or reason
                if content := choice["delta"].get("content"):
                    yield content
    if reason != "length" or len(ids) != 1:
        raise RuntimeError(f"the stream ended with the reason {reason}, under {len(ids)} ids")


def tokens_per_second(address: str, clients: int, tokens: int) -> float:
    started = time.monotonic()
    with ThreadPoolExecutor(clients) as pool:
        answers = list(pool.map(lambda _: "".join(stream(address, tokens)), range(clients)))
    return sum(len(answer.split()) for answer in answers) / (time.monotonic() - started)
