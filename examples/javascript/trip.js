// The Trip Assistant in JavaScript: it starts a chain, requests a trip, shows each approval's link, and ends the chain.

import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { setTimeout as sleep } from "node:timers/promises";

import { SendMessageRequest, TaskState } from "@a2a-js/sdk";
import { ClientFactory, JsonRpcTransportFactory } from "@a2a-js/sdk/client";
import * as jose from "jose";
import * as oauth from "openid-client";

const { HOPSEAL_ISSUER: issuer, HOPSEAL_AGENT_ID, HOPSEAL_KEY_FILE, TRAVEL_URL, REDIRECT_URI } = process.env;
if (![issuer, HOPSEAL_AGENT_ID, HOPSEAL_KEY_FILE, TRAVEL_URL, REDIRECT_URI].every(Boolean)) {
  console.error("Set HOPSEAL_ISSUER, HOPSEAL_AGENT_ID, HOPSEAL_KEY_FILE, TRAVEL_URL and REDIRECT_URI.");
  process.exit(2);
}

const CONSENT = "urn:hopseal:a2a:consent:v1";
const ACTIVE_STATES = [TaskState.TASK_STATE_SUBMITTED, TaskState.TASK_STATE_WORKING];

const key = await jose.importPKCS8(await readFile(HOPSEAL_KEY_FILE, "utf8"), "ES256");
const broker = await oauth.discovery(new URL(issuer), HOPSEAL_AGENT_ID, {}, oauth.PrivateKeyJwt(key), {
  execute: new URL(issuer).hostname === "localhost" ? [oauth.allowInsecureRequests] : [],
});
const brokerKeys = jose.createRemoteJWKSet(new URL(broker.serverMetadata().jwks_uri));
const DPoP = oauth.getDPoPHandle(broker, await oauth.randomDPoPKeyPair());

let hop = await startChain();
const lease = hop.refresh_token;
const chainId = jose.decodeJwt(hop.access_token).txn;
try {
  await bookTrip("Two nights in Lisbon");
} finally {
  await oauth.tokenRevocation(broker, lease); // This ends the chain, and every hop and approval in it.
  console.log("The chain has ended.");
}

async function startChain() {
  const pkceCodeVerifier = oauth.randomPKCECodeVerifier();
  const state = oauth.randomState();
  const parameters = {
    redirect_uri: REDIRECT_URI,
    resource: TRAVEL_URL,
    scope: "trips:book payments:charge",
    state,
    code_challenge: await oauth.calculatePKCECodeChallenge(pkceCodeVerifier),
    code_challenge_method: "S256",
  };
  const callback = await waitForCallback(await oauth.buildAuthorizationUrlWithPAR(broker, parameters, { DPoP }));
  return oauth.authorizationCodeGrant(broker, callback, { pkceCodeVerifier, expectedState: state }, {}, { DPoP });
}

// Replaces a web app's redirect to the broker and its callback route.
async function waitForCallback(authorizationUrl) {
  const { hostname, port, pathname } = new URL(REDIRECT_URI);
  const server = createServer().listen(port, hostname);
  await once(server, "listening");
  console.log(`Allow the trip: ${authorizationUrl}`);
  return new Promise((resolve) => {
    server.on("request", (request, response) => {
      const url = new URL(request.url, REDIRECT_URI);
      if (url.pathname !== pathname) return response.writeHead(404).end();
      server.close();
      response.end("Go back to the terminal.", () => server.closeAllConnections());
      resolve(url);
    });
  });
}

async function bookTrip(requestText) {
  const factory = new ClientFactory({ transports: [new JsonRpcTransportFactory({ fetchImpl: fetchWithHop })] });
  const travel = await factory.createFromUrl(TRAVEL_URL);
  const message = { messageId: crypto.randomUUID(), role: "ROLE_USER", parts: [{ text: requestText }] };
  const request = SendMessageRequest.fromJSON({ message, configuration: { returnImmediately: true } });

  let task = await travel.sendMessage(request);
  const seen = new Set();
  while (ACTIVE_STATES.includes(task.status.state) || getNotices(task).length) {
    for (const notice of getNotices(task)) {
      if (!seen.has(notice)) await showNotice(notice);
      seen.add(notice);
    }
    await sleep(250);
    task = await travel.getTask({ id: task.id });
  }

  if (task.status.state === TaskState.TASK_STATE_COMPLETED) {
    for (const { content } of task.artifacts.flatMap((artifact) => artifact.parts)) console.log(content.value);
  } else {
    console.log(`The trip was not booked: ${TaskState[task.status.state]}`);
    process.exitCode = 1;
  }
}

// Signs a new DPoP proof for each request.
async function fetchWithHop(url, { method, body, headers }) {
  url = new URL(url);
  // The card chose this URL, but the hop is for the agent's registered one.
  if (!`${url}/`.startsWith(`${TRAVEL_URL.replace(/\/$/, "")}/`)) throw new Error(`${url} is outside ${TRAVEL_URL}`);
  // The hop may expire before the user decides.
  if (hop.expiresIn() <= 30) hop = await oauth.refreshTokenGrant(broker, lease, { resource: TRAVEL_URL }, { DPoP });
  headers = new Headers({ ...headers, "A2A-Extensions": CONSENT });
  return oauth.fetchProtectedResource(broker, hop.access_token, url, method, body, headers, { DPoP });
}

function getNotices({ status }) {
  return (status.state === TaskState.TASK_STATE_AUTH_REQUIRED && status.message?.metadata?.[CONSENT]?.notices) || [];
}

// Any agent on the path could have written the status's text, so the link comes only from what the broker signed.
async function showNotice(notice) {
  try {
    const { payload } = await jose.jwtVerify(notice, brokerKeys, { issuer, typ: "notice+jwt", algorithms: ["ES256"] });
    if (payload.txn !== chainId) throw new Error("it belongs to another chain");
    console.log(`${payload.asker} is waiting for your approval: ${payload.url}`);
  } catch (error) {
    console.error(`Dropped a notice: ${error.message}`);
  }
}
