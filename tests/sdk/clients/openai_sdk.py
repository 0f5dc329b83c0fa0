from typing import Literal

import openai
import pydantic


class Visit(pydantic.BaseModel):
    city: Literal["Oslo", "Paris"]


client = openai.OpenAI(max_retries=0)
question = "What is the capital of France?"
chat = {"model": "chat", "messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 60}
chat["reasoning_effort"] = "none"

assert client.models.retrieve("chat").max_model_len == 1024
assert isinstance(client.chat.completions.parse(**chat, response_format=Visit).choices[0].message.parsed, Visit)

tools = [openai.pydantic_function_tool(Visit)]
with client.chat.completions.stream(**chat, tools=tools, tool_choice="required") as stream:
    [call, *_] = stream.get_final_completion().choices[0].message.tool_calls
assert isinstance(call.function.parsed_arguments, Visit)

chunks = list(
    client.chat.completions.create(**chat | {"max_tokens": 3}, n=2, stream=True, stream_options={"include_usage": True})
)
assert {choice.index for chunk in chunks for choice in chunk.choices} == {0, 1}
assert len({chunk.id for chunk in chunks}) == 1
assert chunks[-1].usage.completion_tokens == 6

response = {"model": "chat", "input": question, "temperature": 0, "max_output_tokens": 60}
response["reasoning"] = {"effort": "none"}
with client.responses.stream(**response, text_format=Visit) as stream:
    assert isinstance(stream.get_final_response().output_parsed, Visit)

flat = [{"type": "function", **tools[0]["function"]}]
first = client.responses.create(**response, tools=flat, tool_choice={"type": "function", "name": "Visit"})
[call] = [item for item in first.output if item.type == "function_call"]
result = {"type": "function_call_output", "call_id": call.call_id, "output": "It is sunny there."}
turns = [{"role": "user", "content": question}, *first.output, result]
second = client.responses.create(**response | {"input": turns, "max_output_tokens": 4}, tools=flat)
assert second.usage.input_tokens > client.responses.create(**response | {"max_output_tokens": 1}).usage.input_tokens

try:
    client.responses.create(**response, previous_response_id=first.id)
except openai.BadRequestError as error:
    assert error.param == "previous_response_id"
else:
    raise AssertionError("the earlier turn was forgotten in silence")
