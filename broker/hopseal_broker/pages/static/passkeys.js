// Runs the passkey prompt or provider sign-in of each form that has data-passkey, and shows a failure in the page's alert.

import { decodeBase64url, encodeBase64url } from "./base64url.js";

async function postForm(url, fields = {}) {
  const request = { method: "POST", headers: { Accept: "application/json" }, body: new URLSearchParams(fields) };
  const response = await fetch(url, request).catch(() => null);
  const body = await response?.json().catch(() => null);
  if (response?.ok) return body;
  const message = body?.error_description ?? "Hopseal did not answer. Reload the page to see where things stand.";
  throw Object.assign(new Error(message), { errorCode: body?.error });
}

function serializeCredential(credential, members) {
  const presentMembers = members.filter((name) => credential.response[name]);
  const response = Object.fromEntries(presentMembers.map((name) => [name, encodeBase64url(credential.response[name])]));
  return JSON.stringify({ id: credential.id, rawId: encodeBase64url(credential.rawId), type: credential.type, response });
}

async function createCredential(options) {
  const user = { ...options.user, id: decodeBase64url(options.user.id) };
  const excludeCredentials = options.excludeCredentials.map((descriptor) => ({ ...descriptor, id: decodeBase64url(descriptor.id) }));
  const publicKey = { ...options, challenge: decodeBase64url(options.challenge), user, excludeCredentials };
  return serializeCredential(await navigator.credentials.create({ publicKey }), ["clientDataJSON", "attestationObject"]);
}

async function getAssertion(options) {
  const allowCredentials = options.allowCredentials.map((descriptor) => ({ ...descriptor, id: decodeBase64url(descriptor.id) }));
  const publicKey = { ...options, challenge: decodeBase64url(options.challenge), allowCredentials };
  const members = ["clientDataJSON", "authenticatorData", "signature", "userHandle"];
  return serializeCredential(await navigator.credentials.get({ publicKey }), members);
}

const invite = location.hash.slice(1);

// A passkey that the authenticator has created and the broker has not stored yet, with its confirmation options.
let pendingPasskey = null;

function setPendingPasskey(form, passkey) {
  pendingPasskey = passkey;
  for (const element of form.closest("section").querySelectorAll("[data-step]")) {
    element.hidden = element.dataset.step !== (passkey ? "confirm" : "create");
  }
}

async function confirmPasskey(form) {
  const { credential } = pendingPasskey;
  try {
    pendingPasskey.options ??= await postForm(`${form.action}/confirmation`, { credential });
    await postForm(form.action, { credential, confirmation: await getAssertion(pendingPasskey.options) });
  } catch (error) {
    if (error.name === "NotAllowedError") {
      throw new Error("The new passkey is not added yet. Confirm it with one that you already have.");
    }
    if (error.errorCode !== "stale_challenge") throw error;
    setPendingPasskey(form, null);
    throw new Error("This attempt has ended. Reload the page. If the new passkey is not listed, delete it from your device and add it again.");
  }
  location.reload();
}

const ceremonies = {
  async enrol(form) {
    const credential = await createCredential(await postForm(`${form.action}/options`, { invite }));
    await postForm(form.action, { invite, credential });
    location.replace(form.dataset.next);
  },
  async "first-passkey"(form) {
    await postForm(form.action, { credential: await createCredential(await postForm(`${form.action}/options`)) });
    location.reload();
  },
  async "add-passkey"(form) {
    // Each prompt has its own tap, because Safari may require a user gesture for each.
    if (pendingPasskey) return confirmPasskey(form);
    const credential = await createCredential(await postForm(`${form.action}/options`));
    // Fetched before the next tap, so that its prompt opens at once. On failure, that tap fetches them again.
    const options = await postForm(`${form.action}/confirmation`, { credential }).catch(() => null);
    setPendingPasskey(form, { credential, options });
    form.querySelector("button").removeAttribute("aria-disabled");
  },
  async "remove-passkey"(form) {
    const passkey = form.elements.passkey.value;
    await postForm(form.action, { passkey, confirmation: await getAssertion(await postForm(`${form.action}/options`, { passkey })) });
    location.reload();
  },
  async provider(form) {
    location.assign((await postForm(form.action, new FormData(form))).url);
    form.querySelector("button").removeAttribute("aria-disabled"); // The back/forward cache may restore this page.
  },
  async "sign-in"(form) {
    await postForm(form.action, { credential: await getAssertion(await postForm(`${form.action}/options`)) });
    location.reload();
  },
  async approve(form) {
    const fields = Object.fromEntries(new FormData(form));
    await postForm(form.action, { ...fields, credential: await getAssertion(JSON.parse(form.dataset.options)) });
    location.reload();
  },
};

const ERROR_MESSAGES = {
  NotAllowedError: "No passkey was used, so nothing has changed. Try again.",
  InvalidStateError: "This device already holds one of your passkeys. Choose another device or a security key.",
};

function showError(form, message) {
  // The request may have ended while the prompt was open. Then the page has no alert, and already says so.
  const alert = form.closest("section")?.querySelector("[role=alert]") ?? document.querySelector("[role=alert]");
  if (alert) alert.textContent = message;
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  const ceremony = ceremonies[form.dataset.passkey];
  if (!ceremony) return;
  event.preventDefault();
  // Not `disabled`, which would take the keyboard's focus off the button.
  const button = form.querySelector("button");
  if (button.hasAttribute("aria-disabled")) return;
  button.setAttribute("aria-disabled", "true");
  showError(form, "");
  try {
    if (!window.PublicKeyCredential && ceremony !== ceremonies.provider) {
      throw new Error("This browser cannot use passkeys. Open the link in another.");
    }
    await ceremony(form);
  } catch (error) {
    showError(form, ERROR_MESSAGES[error.name] ?? error.message);
    button.removeAttribute("aria-disabled");
  }
});

async function checkInvite(form) {
  let state = "closed";
  try {
    document.getElementById("invited").textContent = (await postForm(`${form.action}/options`, { invite })).user.name;
    state = "open";
  } catch (error) {
    showError(form, error.message);
  }
  for (const element of form.querySelectorAll(`[data-invite=${state}]`)) element.hidden = false;
}

const enrolmentForm = document.querySelector("[data-passkey=enrol]");
if (enrolmentForm) {
  addEventListener("hashchange", () => location.reload()); // Another invite, opened in the same tab.
  checkInvite(enrolmentForm);
}
