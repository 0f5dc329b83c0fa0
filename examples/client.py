"""Chat, stream and embed with the OpenAI SDK.

llmjob serve smollm2:135m nomic-embed-text --detach
eval "$(llmjob env)"
python examples/client.py
"""

from openai import OpenAI


def main() -> None:
    client = OpenAI()  # Reads OPENAI_BASE_URL and OPENAI_API_KEY.
    models = [model.id for model in client.models.list()]

    reply = client.chat.completions.create(
        model=models[0],
        messages=[{"role": "user", "content": "What is the capital of France?"}],
        temperature=0,
        max_tokens=16,
    )
    print("chat:", reply.choices[0].message.content)

    print("stream: ", end="")
    for chunk in client.chat.completions.create(
        model=models[0],
        messages=[{"role": "user", "content": "Name the days of the week."}],
        temperature=0,
        max_tokens=24,
        stream=True,
    ):
        for choice in chunk.choices:
            print(choice.delta.content or "", end="", flush=True)
    print()

    for model in models[1:]:
        embedding = client.embeddings.create(model=model, input="A sentence.")
        print("embedding:", len(embedding.data[0].embedding), "dimensions")


if __name__ == "__main__":
    main()
