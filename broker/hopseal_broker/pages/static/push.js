// Subscribes this browser to Web Push.

import { decodeBase64url } from "./base64url.js";

const container = document.getElementById("push");
const button = container.querySelector("button");
const baseUrl = container.dataset.root;

function showStatus(message) {
  container.hidden = false;
  container.querySelector("[role=status]").textContent = message;
}

async function requestDevices(request = {}) {
  const response = await fetch(`${baseUrl}devices`, { ...request, headers: { Accept: "application/json" } });
  const body = await response.json().catch(() => null);
  if (response.ok && body) return body;
  throw new Error(body?.error_description ?? "Hopseal did not answer. Try again.");
}

async function computeDeviceId(subscription) {
  const { endpoint, keys } = subscription.toJSON();
  const digest = await crypto.subtle.digest("SHA-256", new TextEncoder().encode(`${endpoint} ${keys.auth}`));
  return Array.from(new Uint8Array(digest), (byte) => byte.toString(16).padStart(2, "0")).join("");
}

async function enableNotifications(key) {
  // This must come first: Safari prompts only during the user gesture.
  if ((await Notification.requestPermission()) !== "granted") {
    throw new Error("Notifications are not allowed. Allow them for this site in the browser's settings.");
  }
  await navigator.serviceWorker.register(`${baseUrl}service-worker.js`, { scope: baseUrl });
  const { pushManager } = await navigator.serviceWorker.ready;
  // A subscription that the broker does not list for this user is expired, removed or another user's.
  await (await pushManager.getSubscription())?.unsubscribe();
  const subscription = await pushManager.subscribe({ userVisibleOnly: true, applicationServerKey: decodeBase64url(key) });
  const { endpoint, keys } = subscription.toJSON();
  await requestDevices({ method: "POST", body: new URLSearchParams({ endpoint, p256dh: keys.p256dh, auth: keys.auth }) });
}

async function showSubscribeButton() {
  const { key, devices } = await requestDevices();
  const subscription = await (await navigator.serviceWorker.getRegistration(baseUrl))?.pushManager.getSubscription();
  const id = subscription && (await computeDeviceId(subscription));
  if (devices.includes(id)) {
    document.querySelector(`[data-device="${id}"] [data-this-device]`)?.removeAttribute("hidden");
    return;
  }
  container.hidden = button.hidden = false;
  button.addEventListener("click", async () => {
    if (button.hasAttribute("aria-disabled")) return;
    button.setAttribute("aria-disabled", "true");
    try {
      await enableNotifications(key);
      button.hidden = true;
      showStatus("Notifications are on for this device.");
      if (document.getElementById("devices-heading")) location.reload();
    } catch (error) {
      showStatus(error instanceof DOMException ? "This browser could not reach its push service. Try again." : error.message);
      button.removeAttribute("aria-disabled");
    }
  });
}

if ("serviceWorker" in navigator && "PushManager" in window && "Notification" in window) {
  showSubscribeButton().catch(() => showStatus("Notifications cannot be switched on just now. Reload the page to try again."));
} else if (navigator.standalone === false) {
  // Safari on iOS, which has push only in an installed web app.
  showStatus("To be notified on this device, tap Share, then Add to Home Screen, and open Hopartifact signature from there.");
}
