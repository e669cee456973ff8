// Runs openid-client for pytest: one JSON line in for each call, and one out with the result or the error.

import { createRequire } from "node:module";
import { createInterface } from "node:readline";
import { pathToFileURL } from "node:url";

// Imports from the example's packages, so that there is one set of versions.
const example = createRequire(new URL("../../examples/javascript/", import.meta.url));
const client = await import(pathToFileURL(example.resolve("openid-client")));
const jose = await import(pathToFileURL(example.resolve("jose")));

const agents = new Map();
let traffic;

async function fetchAndRecord(url, options) {
  const response = await fetch(url, options);
  traffic.push([new URL(url).pathname, response.status]);
  return response;
}

const withIdToken = (tokens) => ({ ...tokens, id_token_claims: tokens.claims() });

const calls = {
  async discovery(agent, issuer, pem, algorithm) {
    agent.auth = client.PrivateKeyJwt(await jose.importPKCS8(pem, "ES256"));
    const execute = [client.enableNonRepudiationChecks]; // The library then checks each ID token's signature too.
    if (issuer.startsWith("http:")) execute.push(client.allowInsecureRequests);
    agent.config = await client.discovery(new URL(issuer), agent.id, {}, agent.auth, {
      algorithm,
      execute,
      [client.customFetch]: fetchAndRecord,
    });
    agent.DPoP = client.getDPoPHandle(agent.config, await client.randomDPoPKeyPair());
    return agent.config.serverMetadata();
  },

  thumbprint: ({ DPoP }) => DPoP.calculateThumbprint(),

  async newProofKey(agent) {
    agent.DPoP = client.getDPoPHandle(agent.config, await client.randomDPoPKeyPair());
  },

  async buildAuthorizationUrlWithPAR({ config, DPoP }, parameters) {
    const checks = {
      pkceCodeVerifier: client.randomPKCECodeVerifier(),
      expectedState: client.randomState(),
      expectedNonce: client.randomNonce(),
    };
    const request = {
      code_challenge: await client.calculatePKCECodeChallenge(checks.pkceCodeVerifier),
      code_challenge_method: "S256",
      state: checks.expectedState,
      nonce: checks.expectedNonce,
      ...parameters,
    };
    return { url: await client.buildAuthorizationUrlWithPAR(config, request, { DPoP }), checks };
  },

  authorizationCodeGrant: ({ config, DPoP }, callback, checks) =>
    client.authorizationCodeGrant(config, new URL(callback), checks, {}, { DPoP }).then(withIdToken),
  clientCredentialsGrant: ({ config, DPoP }, parameters) => client.clientCredentialsGrant(config, parameters, { DPoP }),
  genericGrantRequest: ({ config, DPoP }, type, parameters) =>
    client.genericGrantRequest(config, type, parameters, { DPoP }),
  refreshTokenGrant: ({ config, DPoP }, token, parameters) =>
    client.refreshTokenGrant(config, token, parameters, { DPoP }),
  initiateBackchannelAuthentication: ({ config }, parameters) =>
    client.initiateBackchannelAuthentication(config, parameters),
  pollBackchannelAuthenticationGrant: ({ config, DPoP }, approval) =>
    client.pollBackchannelAuthenticationGrant(config, approval, {}, { DPoP }).then(withIdToken),
  tokenIntrospection: ({ config }, token) => client.tokenIntrospection(config, token),
  tokenRevocation: ({ config }, token) => client.tokenRevocation(config, token),

  // Redemption is a Hopseal extension, so this combines the library's client authentication and DPoP request.
  async redeem({ config, auth, DPoP }, parameters) {
    const server = config.serverMetadata();
    const [url, body] = [new URL(server.approval_redemption_endpoint), new URLSearchParams(parameters)];
    const headers = new Headers();
    await auth(server, config.clientMetadata(), body, headers);
    const { token } = parameters;
    const response = await client.fetchProtectedResource(config, token, url, "POST", body, headers, { DPoP });
    return { status: response.status, ...(await response.json()) };
  },

  async verify({ config }, jwt, typ, jwksMetadataKey = "jwks_uri") {
    const server = config.serverMetadata();
    const keys = jose.createRemoteJWKSet(new URL(server[jwksMetadataKey]));
    return (await jose.jwtVerify(jwt, keys, { issuer: server.issuer, typ })).payload;
  },
};

for await (const line of createInterface({ input: process.stdin })) {
  const [id, name, ...parameters] = JSON.parse(line);
  if (!agents.has(id)) agents.set(id, { id });
  traffic = [];
  try {
    console.log(JSON.stringify({ result: await calls[name](agents.get(id), ...parameters), traffic }));
  } catch (error) {
    const failure = `${error.name} ${error.error ?? error.code}: ${error.error_description ?? error.message}`;
    const cause = error.cause instanceof Error ? ` (${error.cause})` : "";
    console.log(JSON.stringify({ failure: failure + cause, traffic }));
  }
}
