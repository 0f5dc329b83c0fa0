import json

import ollama


def visit(city: str) -> str:
    """Goes to a city.

    Args:
        city: Its name
    """
    return city


question = "What is the capital of France?"
messages = [{"role": "user", "content": question}]
options = {"temperature": 0, "num_predict": 16, "num_ctx": 512}

assert sorted(model.model for model in ollama.list().models) == ["chat", "embed"]
assert len(ollama.ps().models) == 2
assert "embedding" in ollama.show("embed").capabilities

whole = ollama.chat("Chat:latest", messages, options=options)
parts = list(ollama.chat("chat", messages, options=options, stream=True))
assert "Paris" in whole.message.content
assert "Paris" in "".join(part.message.content for part in parts)
assert (parts[-1].done, parts[-1].prompt_eval_count) == (True, whole.prompt_eval_count)

assert "Paris" in ollama.generate("chat", question, options=options).response
raw = ollama.generate("chat", "One, two, three, four,", raw=True, options=options, stream=True)
assert "".join(part.response for part in raw).startswith(" five")
assert ollama.generate("chat").done_reason == "load"

schema = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
schema["additionalProperties"] = False
shaped = ollama.chat("chat", messages, format=schema, think=False, options={"num_predict": 60})
assert json.loads(shaped.message.content) == {"city": "Oslo"}

call = {"role": "assistant", "tool_calls": [{"function": {"name": "visit", "arguments": {"city": "Oslo"}}}]}
result = {"role": "tool", "tool_name": "visit", "content": "It is sunny there."}
counts = [
    ollama.chat("chat", turns, tools=[visit], options={"num_predict": 1}).prompt_eval_count
    for turns in (messages, [*messages, call, result])
]
assert whole.prompt_eval_count + 10 < counts[0] < counts[1] - 10, counts

assert [len(vector) for vector in ollama.embed("embed", ["sea", "land"]).embeddings] == [384, 384]
assert len(ollama.embeddings("embed", "sea").embedding) == 384

try:
    ollama.chat("absent", messages)
except ollama.ResponseError as error:
    assert (error.status_code, "chat, embed" in error.error) == (404, True)
else:
    raise AssertionError("another model answered")
