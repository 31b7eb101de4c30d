// Browser notifications of requests that this person can answer. They are off until the person turns them on.

import { toast } from "./toast.js";

const button = document.getElementById("notify");
const key = `notify:${document.querySelector(".account").dataset.person}`;
const isOffered = "Notification" in window && isSecureContext;

function isOn() {
  return isOffered && Notification.permission === "granted" && localStorage.getItem(key) === "on";
}

function showSetting() {
  button.hidden = !isOffered;
  button.textContent = isOn() ? "Turn notifications off" : "Turn notifications on";
}

export function notify(notices = []) {
  if (!isOn() || document.hasFocus()) return;
  for (const { title, body, link } of notices) {
    try {
      // The tag makes one notification of what several tabs raise.
      const notification = new Notification(title, { body, tag: link, icon: "/static/icon.svg" });
      notification.onclick = () => (open(link, "_blank"), notification.close());
    } catch {
      localStorage.removeItem(key);
      showSetting();
      return toast("This browser lets no page raise notifications");
    }
  }
}

button.addEventListener("click", async () => {
  if (isOn()) localStorage.removeItem(key);
  else if ((await Notification.requestPermission()) === "granted") localStorage.setItem(key, "on");
  else return toast("The browser blocks notifications. Allow them in this site’s settings");
  showSetting();
  toast(isOn() ? "You are notified while an inbox tab is open" : "Notifications are off");
});

addEventListener("storage", showSetting);
showSetting();
