// Keeps an unsent message for this tab, person and session, so that a visit to another page does not lose it.

const box = document.querySelector(".composer textarea");
const key = `draft ${box?.form.elements.person.value} ${location.pathname}`;

if (box) {
  box.value ||= sessionStorage.getItem(key) ?? "";
  addEventListener("pagehide", () => (box.value ? sessionStorage.setItem(key, box.value) : sessionStorage.removeItem(key)));
}
