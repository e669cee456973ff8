// Updates #live from the broker's event stream, and runs its countdown timers.

import { restartTapGuard } from "./tap-guard.js";

const RETRY_MILLISECONDS = 2000;
const MAX_INBOX_ROWS = 100;

const container = document.getElementById("live");
const baseTitle = document.title;
let renderedAt = Date.now(); // Only differences are used, so clock skew has no effect.
let eventSource = null;
let retryTimer = null;
let latestHtml = null;

// The same format as format_countdown in filters.py.
function formatCountdown(seconds) {
  const minutes = Math.floor(seconds / 60);
  const hours = Math.floor(minutes / 60);
  const days = Math.floor(hours / 24);
  if (days) return `${days} ${days === 1 ? "day" : "days"} ${hours % 24} h`;
  if (hours) return `${hours} h ${minutes % 60} min`;
  return `${minutes} min ${seconds % 60} s`;
}

function updateTimers() {
  for (const timer of container.querySelectorAll("[data-seconds]")) {
    const secondsLeft = Math.max(0, timer.dataset.seconds - Math.round((Date.now() - renderedAt) / 1000));
    timer.textContent = formatCountdown(secondsLeft);
  }
  const pendingCount = container.querySelectorAll("[data-request]").length;
  document.title = pendingCount ? `(${pendingCount}) ${baseTitle}` : baseTitle;
}

// A row that has ended keeps its position and height, and a new row goes last, so that no row moves.
function mergeInboxRows(list, update) {
  const updatedLinks = new Map([...update.querySelectorAll("[data-request]")].map((link) => [link.id, link]));
  for (const link of list.querySelectorAll("[data-request]")) {
    const updated = updatedLinks.get(link.id);
    updatedLinks.delete(link.id);
    if (updated) {
      link.querySelector("[data-seconds]").dataset.seconds = updated.querySelector("[data-seconds]").dataset.seconds;
    } else {
      link.style.height = `${link.getBoundingClientRect().height}px`;
      link.removeAttribute("data-request");
      link.toggleAttribute("data-ended", true);
      link.querySelector(".foot").textContent = "No longer waiting";
    }
  }
  for (const link of updatedLinks.values()) list.append(link.parentElement);
  list.nextElementSibling?.remove();
  list.after(...update.querySelectorAll(".inbox ~ *"));
}

function renderHtml(html, { preserveRows }) {
  const template = document.createElement("template");
  template.innerHTML = html; // Rendered and escaped by the broker, like the rest of the page.
  const list = container.querySelector(".inbox");
  const previousHeight = container.offsetHeight;
  if (preserveRows && list && list.children.length < MAX_INBOX_ROWS) {
    mergeInboxRows(list, template.content);
  } else {
    for (const input of container.querySelectorAll(".field input")) {
      const replacement = template.content.getElementById(input.id);
      if (replacement?.name === input.name) replacement.value = input.value;
    }
    container.replaceChildren(template.content);
  }
  if (container.offsetHeight !== previousHeight) document.querySelectorAll("#live ~ * :is(a, button)").forEach(restartTapGuard);
}

function handleSignOut() {
  disconnect();
  // A reload would discard private input, which must not be written to the browser's storage either.
  const hasInput = [...container.querySelectorAll(".field input")].some((input) => input.value);
  if (hasInput) document.getElementById("signed-out").hidden = false;
  else location.reload();
}

function removeEndedRows() {
  if (!document.hidden || !container.querySelector("[data-ended]")) return;
  renderHtml(latestHtml, { preserveRows: false });
  updateTimers();
}

function renderFragment(fragment) {
  document.getElementById("signed-out").hidden = true;
  document.getElementById("offline").hidden = true;
  if (fragment.version === container.dataset.version) return;
  const focusedId = document.activeElement?.id;
  latestHtml = fragment.html;
  renderHtml(fragment.html, { preserveRows: !document.hidden });
  container.dataset.version = fragment.version;
  document.getElementById("summary").textContent = fragment.summary;
  if (focusedId) document.getElementById(focusedId)?.focus({ preventScroll: true });
  renderedAt = Date.now();
  updateTimers();
}

function disconnect() {
  clearTimeout(retryTimer);
  eventSource?.close();
}

function connect() {
  disconnect();
  // Over HTTP/1.1 a browser has six connections to a host, so only the inbox keeps one in a hidden tab.
  if (!container.dataset.events || (document.hidden && document.body.dataset.page !== "inbox")) return;
  eventSource = new EventSource(container.dataset.events);
  eventSource.addEventListener("part", (event) => renderFragment(JSON.parse(event.data)));
  eventSource.addEventListener("signed-out", handleSignOut);
  // EventSource does not reconnect after an error status, such as a proxy's during a restart.
  eventSource.addEventListener("error", () => {
    disconnect();
    document.getElementById("offline").hidden = false;
    retryTimer = setTimeout(connect, RETRY_MILLISECONDS);
  });
}

if (container) {
  updateTimers();
  setInterval(updateTimers, 1000);
  addEventListener("pageshow", connect);
  addEventListener("pagehide", disconnect);
  document.addEventListener("visibilitychange", connect);
  document.addEventListener("visibilitychange", removeEndedRows);
  // Signing out ends the stream too, and its reload must not preempt the form's own redirect.
  document.querySelector(".account").addEventListener("submit", disconnect);
}
