// Formats each timestamp in the device's time zone. The month is a name, so that the date is unambiguous.

const formatter = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeStyle: "short" });

for (const element of document.querySelectorAll("[data-timestamp]")) {
  element.textContent = formatter.format(element.dataset.timestamp * 1000);
}
