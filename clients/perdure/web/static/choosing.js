// The page on which several requests are chosen: one box for all, and a count of those that are ticked.

const form = document.querySelector(".choosing");
const all = form.querySelector("[data-all]");
const boxes = [...form.querySelectorAll("[name=id]")];

function showCount() {
  const count = boxes.filter((box) => box.checked).length;
  all.checked = count === boxes.length;
  all.indeterminate = count > 0 && !all.checked;
  form.querySelector("[data-count]").textContent = `${count} chosen`;
  for (const button of form.querySelectorAll("button")) button.disabled = !count;
}

form.addEventListener("change", ({ target }) => {
  if (target === all) for (const box of boxes) box.checked = all.checked;
  showCount();
});
// After Back, the browser ticks the boxes again only once the page has loaded.
addEventListener("pageshow", () => setTimeout(showCount));
all.parentNode.hidden = false;
showCount();
