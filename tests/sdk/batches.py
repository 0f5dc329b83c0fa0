"""The SDK's own batch calls. `start` prints a batch's id once it is under way; `finish ID` sees it to its end."""

import json
import sys
import time

import openai

client = openai.OpenAI(max_retries=0)
CHAT = "/v1/chat/completions"
LINES = 120


def create(bodies):
    lines = [{"custom_id": f"r{n}", "method": "POST", "url": CHAT, "body": body} for n, body in enumerate(bodies)]
    upload = client.files.create(file=("in.jsonl", "\n".join(map(json.dumps, lines)).encode()), purpose="batch")
    assert client.files.retrieve(upload.id).filename == "in.jsonl"
    return client.batches.create(input_file_id=upload.id, endpoint=CHAT, completion_window="24h", metadata={"a": "b"})


def poll(batch_id, condition):
    deadline = time.monotonic() + 120
    while not condition(batch := client.batches.retrieve(batch_id)):
        assert time.monotonic() < deadline, batch
        time.sleep(0.1)
    return batch


def read(file_id):
    return [json.loads(line) for line in client.files.content(file_id).text.splitlines()]


def body(**fields):
    return {"model": "m", "messages": [], "max_tokens": 2, "pace_ms": 50} | fields


if sys.argv[1] == "start":
    invalid = poll(create([body(), body(model="other")]).id, lambda batch: batch.status == "failed")
    assert "line 2" in invalid.errors.data[0].message, invalid

    endless = create([body(pace_ms=200)] * 5000)
    poll(endless.id, lambda batch: batch.request_counts.completed > 0)
    client.chat.completions.create(model="m", messages=[], max_tokens=1)
    assert client.batches.retrieve(endless.id).request_counts.completed < 2500, "a client's request must go first"
    assert client.batches.cancel(endless.id).status == "cancelling"
    assert 0 < len(read(poll(endless.id, lambda batch: batch.status == "cancelled").output_file_id)) < 5000

    wanted = create([body(status=400)] + [body()] * (LINES - 1))
    print(poll(wanted.id, lambda batch: batch.request_counts.completed > 0).id)
else:
    batch = poll(sys.argv[2], lambda batch: batch.status == "completed")
    assert (batch.request_counts.completed, batch.request_counts.failed, batch.metadata) == (LINES - 1, 1, {"a": "b"})
    results = read(batch.output_file_id)
    assert sorted(line["custom_id"] for line in results) == sorted(f"r{n}" for n in range(1, LINES))
    assert all(line["response"]["body"]["choices"][0]["message"]["content"] == " 0 1" for line in results)
    assert [line["response"]["status_code"] for line in read(batch.error_file_id)] == [400]
    assert [one.status for one in client.batches.list(limit=1)] == ["completed", "cancelled", "failed"]
    assert client.files.delete(batch.output_file_id).deleted
    assert batch.output_file_id not in [file.id for file in client.files.list()]

    oldest_first = [file.id for file in client.files.list(order="asc", limit=2)]
    assert len(oldest_first) > 4 and oldest_first[::-1] == [file.id for file in client.files.list()]
    for file in client.files.list(limit=2):
        client.files.delete(file.id)
    assert not list(client.files.list())
    try:
        client.files.create(file=b"{}", purpose="batch", expires_after={"anchor": "created_at", "seconds": 3600})
    except openai.BadRequestError as error:
        assert "expires_after" in error.message
    else:
        raise AssertionError("a file would never expire")
