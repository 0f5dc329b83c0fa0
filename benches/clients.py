"""The clients of the soak. Each makes one request of the stand-in engine, whose answer is known to the letter."""

import json
import random
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPResponse
from typing import Any


def counting(tokens: int) -> str:
    return "".join(f" {number}" for number in range(tokens))


def expect(got: object, wanted: object) -> None:
    if got != wanted:
        raise ValueError(f"got {str(got)[-200:]}, wanted {str(wanted)[-200:]}")


@contextmanager
def chat(address: str, **fields: object) -> Iterator[HTTPResponse]:
    body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0} | fields
    with closing(HTTPConnection(address, timeout=120)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body), {"content-type": "application/json"})
        with connection.getresponse() as response:
            if response.status != 200:
                raise ValueError(response.read())
            yield response


def deltas(response: HTTPResponse) -> list[Any]:
    """Reads a stream, which must finish once, under one id."""
    data = [line.removeprefix(b"data: ").strip() for line in response if line.strip()]
    expect(data[-1:], [b"[DONE]"])
    events = [json.loads(event) for event in data[:-1]]
    choices = [event["choices"][0] for event in events]
    expect(len({event["id"] for event in events}), 1)
    expect([choice["finish_reason"] for choice in choices], [None] * (len(choices) - 1) + ["length"])
    return [choice["delta"] for choice in choices]


def stream(address: str, dice: random.Random) -> None:
    tokens, pace = dice.choice([(40, 25), (5, 200), (1000, 0)])
    with chat(address, stream=True, max_tokens=tokens, pace_ms=pace) as response:
        expect("".join(delta.get("content", "") for delta in deltas(response)), counting(tokens))


def tool_call(address: str, _: random.Random) -> None:
    """This can be recovered only by a replay."""
    with chat(address, stream=True, max_tokens=30, pace_ms=20, field="tool_calls", tools=[{}]) as response:
        calls = [call for delta in deltas(response) for call in delta.get("tool_calls", [])]
    expect("".join(call["function"]["arguments"] for call in calls), counting(30))
    expect(sum("id" in call for call in calls), 1)


def plain(address: str, dice: random.Random) -> None:
    tokens, image = dice.randint(1, 30), "A" * dice.choice([0, 0, 0, 1_000_000])
    with chat(address, max_tokens=tokens, pace_ms=10, image=image) as response:
        expect(json.load(response)["choices"][0]["message"]["content"], counting(tokens))


def aborted(address: str, dice: random.Random) -> None:
    with chat(address, stream=True, max_tokens=100_000, pace_ms=dice.choice([1, 20])) as response:
        response.read(dice.randint(0, 2000))


def stalled(address: str, _: random.Random) -> None:
    """Stops reading an answer that would fill any buffer."""
    with chat(address, stream=True, max_tokens=100_000_000) as response:
        response.readline()
        time.sleep(10)


Client = Callable[[str, random.Random], None]
MIX: list[Client] = [*[stream] * 8, *[tool_call] * 2, *[plain] * 3, *[aborted] * 2, stalled]
