// Asks the question in argv with the TypeScript SDK, whole and then streamed. Prints the answers as a JSON list.

const { Anthropic } = require("@anthropic-ai/sdk");

async function main() {
  const client = new Anthropic({ maxRetries: 0 });
  const request = { model: "claude-sonnet-5", max_tokens: 100, messages: [{ role: "user", content: process.argv[2] }] };
  const whole = await client.messages.create(request);
  const streamed = await client.messages.stream(request).finalText();
  console.log(JSON.stringify([whole.content.map((block) => block.text ?? "").join(""), streamed]));
}

main();
