const assert = require("node:assert");
const { OpenAI } = require("openai");

const client = new OpenAI({ maxRetries: 0 });
const asked = { model: "chat", temperature: 0 };
const question = "What is the capital of France?";

(async () => {
  const messages = [{ role: "user", content: question }];
  const chat = await client.chat.completions.stream({ ...asked, messages, max_tokens: 16 }).finalContent();
  assert.match(chat, /Paris/);
  const stream = client.responses.stream({ ...asked, input: question, max_output_tokens: 16 });
  let text = "";
  for await (const event of stream) text += event.type === "response.output_text.delta" ? event.delta : "";
  assert.match(text, /Paris/);
  const cut = await client.chat.completions.create({
    ...asked,
    messages: [{ role: "user", content: "Hello 😀".slice(0, 7) }],
    max_tokens: 2,
  });
  assert.equal(cut.usage.completion_tokens, 2);
  const embedded = await client.embeddings.create({ model: "embed", input: "sea", dimensions: 8 });
  assert.equal(embedded.data[0].embedding.length, 8);
})();
