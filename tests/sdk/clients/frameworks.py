from typing import Literal

import pydantic
from langchain_ollama import ChatOllama
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from llama_index.llms.openai_like import OpenAILike


class Visit(pydantic.BaseModel):
    city: Literal["Oslo", "Paris"]


question = "What is the capital of France?"

chat = ChatOpenAI(model="chat", temperature=0, max_tokens=60, max_retries=0, reasoning_effort="none")
assert "Paris" in "".join(chunk.content for chunk in chat.stream(question, max_tokens=16))
for method in ("json_schema", "function_calling"):
    assert isinstance(chat.with_structured_output(Visit, method=method, strict=True).invoke(question), Visit)
assert len(OpenAIEmbeddings(model="embed", check_embedding_ctx_length=False).embed_query("sea")) == 384
assert "Paris" in ChatOllama(model="chat", temperature=0, num_predict=16).invoke(question).content

llm = OpenAILike(model="chat", is_chat_model=True, temperature=0, max_tokens=16, max_retries=0)
assert "Paris" in llm.complete(question).text
assert "Paris" in list(llm.stream_complete(question))[-1].text
