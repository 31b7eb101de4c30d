// What every page does: times in the reader's own terms, and controls that act when changed.

const UNITS = [["d", 86400], ["h", 3600], ["min", 60], ["s", 1]];
const clock = new Intl.DateTimeFormat(undefined, { timeStyle: "short" });
const calendar = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

function span(seconds, precise = false) {
  const [unit, size] = UNITS.find(([, size]) => seconds >= size) ?? UNITS.at(-1);
  const rest = precise && size >= 3600 && seconds % size >= 60 ? ` ${span(seconds % size)}` : "";
  return `${Math.floor(seconds / size)} ${unit}${rest}`;
}

function wording(at, form) {
  const age = (Date.now() - at) / 1000;
  if (form === "ago") return age < 5 ? "just now" : `${span(age)} ago`;
  if (form === "until") return age > -1 ? "now" : `in ${span(-age, true)}`;
  return (at.toDateString() === new Date().toDateString() ? clock : calendar).format(at);
}

export function showTimes(selector = "time") {
  for (const time of document.querySelectorAll(selector)) {
    const at = new Date(time.dateTime);
    const text = wording(at, time.dataset.form);
    if (time.textContent !== text) time.textContent = text;
    time.title ||= at.toLocaleString();
  }
}

showTimes();
setInterval(() => document.hidden || showTimes("time:not([data-form=clock])"), 1000);

document.addEventListener("change", ({ target }) => {
  if (target.matches("[data-submit]")) target.form.requestSubmit();
});

document.addEventListener("click", ({ target }) => {
  for (const menu of document.querySelectorAll(".menu[open]")) menu.open = menu.contains(target);
});
