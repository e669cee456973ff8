// Shows each push as a notification that opens its approval page. It has no fetch handler, so it intercepts no request.

const baseUrl = self.registration.scope;

// The payload's url is untrusted, so the result is always an approval page or the inbox of this broker.
function resolvePageUrl(url) {
  const id = /\/approvals\/([0-9a-f]+)$/.exec(url)?.[1];
  return id ? `${baseUrl}approvals/${id}` : `${baseUrl}inbox`;
}

function parsePayload(data) {
  try {
    return data.json() ?? {};
  } catch {
    return {}; // Safari ends a subscription whose pushes show nothing.
  }
}

self.addEventListener("install", () => self.skipWaiting());

self.addEventListener("push", (event) => {
  const { title = "A request waits for you", url } = parsePayload(event.data);
  const pageUrl = resolvePageUrl(url);
  // The tag deduplicates a push that was delivered twice.
  event.waitUntil(self.registration.showNotification(title, { body: "Tap to review it.", tag: pageUrl, renotify: pageUrl === `${baseUrl}inbox`, data: pageUrl }));
});

self.addEventListener("notificationclick", (event) => {
  event.notification.close();
  event.waitUntil(self.clients.openWindow(resolvePageUrl(event.notification.data)));
});

// The old subscription authenticates the renewal. Without one, the inbox offers its button again.
async function renewSubscription({ oldSubscription, newSubscription }) {
  if (!oldSubscription) return;
  const subscription = newSubscription ?? (await self.registration.pushManager.subscribe(oldSubscription.options));
  const previous = oldSubscription.toJSON();
  const { endpoint, keys } = subscription.toJSON();
  const body = new URLSearchParams({ endpoint, ...keys, old_endpoint: previous.endpoint, old_auth: previous.keys.auth });
  await fetch(`${baseUrl}devices/renew`, { method: "POST", headers: { Accept: "application/json" }, body });
}

self.addEventListener("pushsubscriptionchange", (event) => event.waitUntil(renewSubscription(event)));
