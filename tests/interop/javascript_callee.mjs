// Serves agents on @a2a-js/sdk. The argument is JSON: {port, agents: [{path, card, keyFile?}]}.
// A message's first part is a JSON instruction, which `execute` carries out.

import { createPrivateKey } from "node:crypto";
import { readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";

import { requirePackage } from "./javascript_packages.mjs";

const express = requirePackage("express");
const { AgentCard, Part, Role, TaskState, generateAgentCardSignature } = requirePackage("@a2a-js/sdk");
const { AgentEvent, DefaultRequestHandler, InMemoryTaskStore } = requirePackage("@a2a-js/sdk/server");
const { UserBuilder, agentCardHandler, jsonRpcHandler, restHandler } = requirePackage("@a2a-js/sdk/server/express");

// Part.fromJSON reads `data: null` as a part with no content.
function parsePart(json) {
  const part = Part.fromJSON(json);
  return "data" in json ? { ...part, content: { $case: "data", value: json.data } } : part;
}

async function execute({ taskId, contextId, task, userMessage }, bus) {
  const instruction = JSON.parse(userMessage.parts[0].content.value);
  const buildMessage = (parts, messageId = crypto.randomUUID()) => {
    return { messageId, contextId, role: Role.ROLE_AGENT, parts, extensions: [], referenceTaskIds: [] };
  };
  const publishStatus = (state, fields) => {
    const status = { state, timestamp: new Date().toISOString(), ...fields };
    bus.publish(AgentEvent.statusUpdate({ taskId, contextId, status }));
  };

  if (instruction.echo) return bus.publish(AgentEvent.message(buildMessage(userMessage.parts.slice(1))));
  if (instruction.reply) return bus.publish(AgentEvent.message(buildMessage(instruction.reply.map(parsePart))));

  const status = { state: TaskState.TASK_STATE_SUBMITTED };
  bus.publish(AgentEvent.task(task ?? { id: taskId, contextId, status, artifacts: [], history: [userMessage] }));
  if (instruction.delay) await sleep(instruction.delay * 1000);
  if (instruction.ignore) return;
  if (instruction.question) {
    const parts = [parsePart({ text: instruction.question })];
    const fields = instruction.identical
      ? { message: buildMessage(parts, "question"), timestamp: undefined }
      : { message: buildMessage(parts) };
    return publishStatus(TaskState.TASK_STATE_INPUT_REQUIRED, fields);
  }
  for (const { artifact, append } of instruction.chunks ?? []) {
    const parts = artifact.parts.map(parsePart);
    const complete = { name: "", description: "", extensions: [], ...artifact, parts };
    bus.publish(AgentEvent.artifactUpdate({ taskId, contextId, artifact: complete, append, lastChunk: false }));
  }
  publishStatus(TaskState.TASK_STATE_COMPLETED);
}

const { port, agents } = JSON.parse(process.argv[2]);
const app = express();
for (const { path, card: document, keyFile } of agents) {
  let card = AgentCard.fromJSON(document);
  if (keyFile) {
    const key = createPrivateKey(readFileSync(keyFile));
    card = await generateAgentCardSignature(key, { alg: "ES256", typ: "JOSE", kid: "key" })(card);
  }
  const requestHandler = new DefaultRequestHandler(card, new InMemoryTaskStore(), { execute, async cancelTask() {} });
  const legacyCompat = { enabled: card.supportedInterfaces.some((entry) => entry.protocolVersion === "0.3") };
  const options = { requestHandler, userBuilder: UserBuilder.noAuthentication, legacyCompat };
  app.use(`${path}/.well-known/agent-card.json`, agentCardHandler({ agentCardProvider: requestHandler, legacyCompat }));
  app.use(`${path}/rpc`, jsonRpcHandler(options));
  app.use(`${path}/rest`, restHandler(options));
}
app.listen(port, "127.0.0.1", (error) => {
  if (error) throw error;
  console.log("listening");
});
