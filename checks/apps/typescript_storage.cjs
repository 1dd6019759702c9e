// Does what python_storage.py does, with the TypeScript SDK.

const { setTimeout: sleep } = require("node:timers/promises");
const { Anthropic, toFile } = require("@anthropic-ai/sdk");

async function main() {
  const client = new Anthropic({ maxRetries: 0 });
  const { batches } = client.messages;
  const [files, made, results, listed] = [[], [], [], []];
  for (let n = 0; n < 5; n++) {
    const { id } = await client.files.upload({ file: await toFile(Buffer.from("The harbour opens at six."), `${n}.txt`) });
    const messages = [{ role: "user", content: [{ type: "document", source: { type: "file", file_id: id } }] }];
    const requests = [{ custom_id: "only", params: { model: "claude-sonnet-5", max_tokens: 2, messages } }];
    files.unshift(id);
    made.unshift((await batches.create({ requests })).id);
  }
  for (const id of made) {
    while ((await batches.retrieve(id)).processing_status !== "ended") await sleep(100);
    for await (const line of await batches.results(id)) results.push(line.result.type);
  }
  for await (const file of client.files.list({ limit: 2 })) listed.push((await client.files.delete(file.id)).id);
  for await (const batch of batches.list({ limit: 2 })) listed.push((await batches.delete(batch.id)).id);
  console.log(JSON.stringify({ made: [...files, ...made], listed, results }));
}

main();
