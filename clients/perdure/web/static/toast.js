// A short remark at the top of the page.

const TOAST_MS = 4000;
let timer;

export function toast(text) {
  const element = document.getElementById("toast");
  element.textContent = text;
  clearTimeout(timer);
  timer = setTimeout(() => (element.textContent = ""), TOAST_MS);
}
