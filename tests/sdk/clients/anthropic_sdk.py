import os

import anthropic

client = anthropic.Anthropic(max_retries=0)
messages = [{"role": "user", "content": "What is the capital of France?"}]
asked = {"model": "chat", "messages": messages, "max_tokens": 60, "extra_body": {"temperature": 0}}
asked["thinking"] = {"type": "disabled"}

with client.messages.stream(**asked, stop_sequences=["Paris"]) as stream:
    message = stream.get_final_message()
assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "Paris"), message
assert "Paris" not in message.content[0].text
assert message.usage.input_tokens > 5 and message.usage.output_tokens > 1

schema = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
tools = [{"name": "visit", "strict": True, "input_schema": schema | {"additionalProperties": False}}]
with client.messages.stream(**asked, tools=tools, tool_choice={"type": "any"}) as stream:
    message = stream.get_final_message()
call = message.content[-1]
assert (message.stop_reason, call.input) == ("tool_use", {"city": "Oslo"}), message

result = {"type": "tool_result", "tool_use_id": call.id, "content": "It is sunny there."}
turns = [*messages, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
assert client.messages.create(**asked | {"messages": turns, "max_tokens": 2}, tools=tools).stop_reason == "max_tokens"

try:
    counted = client.messages.count_tokens(model="chat", messages=messages).input_tokens
except anthropic.NotFoundError as error:
    assert os.environ["ENGINE"] == "ollama" and "--engine llamacpp" in error.message
else:
    usage = client.messages.create(model="chat", messages=messages, max_tokens=1).usage
    assert counted == usage.input_tokens + usage.cache_read_input_tokens
