// Copy buttons, tabs and tables. Text from a model or a log is only ever moved as textContent.
"use strict";
document.documentElement.classList.add("js");

const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);

for (const button of all(".copy")) {
  button.setAttribute("aria-live", "polite");
  button.addEventListener("click", async () => {
    const text = button.previousElementSibling;
    try {
      await navigator.clipboard.writeText(text.textContent);
      button.textContent = "Copied";
    } catch {
      // Plain HTTP has no clipboard API.
      getSelection().selectAllChildren(text);
      button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
    }
    setTimeout(() => (button.textContent = "Copy"), 2000);
  });
}

for (const tabs of all(".tabs")) {
  const buttons = all("button", tabs);
  const show = (chosen) => {
    for (const button of buttons) {
      button.setAttribute("aria-pressed", button === chosen);
      document.getElementById(button.getAttribute("aria-controls")).hidden = button !== chosen;
    }
  };
  for (const button of buttons) button.addEventListener("click", () => show(button));
  show(buttons[0]);
}

const ROWS_AT_FIRST = 10;

function enliven(holder) {
  const body = holder.querySelector("tbody");
  const heads = all("th", holder);
  const rows = [...body.rows];
  const what = holder.dataset.what;
  const search = make("input", { type: "search", placeholder: `Search ${what}`, ariaLabel: `Search ${what}` });
  const count = make("span", { className: "faint", role: "status" });
  const more = make("button", { type: "button" });
  let showAll = false;

  function update() {
    const wanted = search.value.trim().toLowerCase();
    const found = rows.filter((row) => row.cells[0].textContent.toLowerCase().includes(wanted));
    body.replaceChildren(...(showAll ? found : found.slice(0, ROWS_AT_FIRST)));
    count.textContent = wanted ? `${found.length} of ${rows.length} ${what}` : "";
    more.hidden = found.length <= ROWS_AT_FIRST;
    more.textContent = showAll ? `Show only ${ROWS_AT_FIRST}` : `Show all ${found.length}`;
  }

  function sortBy(head, column) {
    const numeric = "value" in rows[0].cells[column].dataset;
    const descending = head.ariaSort ? head.ariaSort === "ascending" : numeric;
    const order = numeric
      ? (a, b) => a.dataset.value - b.dataset.value
      : (a, b) => a.textContent.localeCompare(b.textContent, "en", { numeric: true });
    rows.sort((a, b) => order(a.cells[column], b.cells[column]) * (descending ? -1 : 1));
    for (const other of heads) other.removeAttribute("aria-sort");
    head.ariaSort = descending ? "descending" : "ascending";
    update();
  }

  heads.forEach((head, column) => {
    const button = make("button", { type: "button", textContent: head.textContent.trim() });
    button.addEventListener("click", () => sortBy(head, column));
    head.replaceChildren(button);
  });
  search.addEventListener("input", update);
  more.addEventListener("click", () => {
    showAll = !showAll;
    update();
  });
  if (rows.length > ROWS_AT_FIRST) {
    const tools = make("div", { className: "tools" });
    tools.append(search, count);
    holder.prepend(tools);
    holder.append(more);
  }
  update();
}

all(".ranked").forEach(enliven);
