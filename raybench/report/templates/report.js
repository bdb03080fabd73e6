"use strict";
const table = document.getElementById("board.table");
const body = table.tBodies[0];
const rows = [...body.rows];
const filters = document.querySelector(".filters");
const words = new Map(rows.map((row) => [row, `${row.textContent} ${row.dataset.words}`.toLowerCase()]));
const collator = new Intl.Collator(undefined, { numeric: true });

function filter() {
  const { verdict, track, words: typed } = filters.elements;
  const wanted = typed.value.toLowerCase().split(/\s+/);
  for (const row of rows) {
    row.hidden = !(
      (!verdict.value || row.dataset.verdict === verdict.value) &&
      (!track.value || row.dataset.track === track.value) &&
      wanted.every((word) => words.get(row).includes(word))
    );
  }
  document.querySelector(".nothing").hidden = rows.some((row) => !row.hidden);
}

function sortBy(heading) {
  const flipped = { ascending: "descending", descending: "ascending" }[heading.getAttribute("aria-sort")];
  const order = flipped ?? heading.dataset.first ?? "ascending";
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", order);
  const sign = order === "ascending" ? 1 : -1;
  const compare = "numeric" in heading.dataset ? (a, b) => a - b : collator.compare;
  const keyed = rows.map((row) => {
    const cell = row.cells[heading.cellIndex];
    return [cell.dataset.key ?? cell.textContent, row];
  });
  // Rows with no value go last in both orders.
  keyed.sort(([a], [b]) => (a === "") - (b === "") || sign * compare(a, b));
  body.append(...keyed.map(([, row]) => row));
}

function fillIn(section) {
  const held = section?.querySelector(":scope > noscript");
  if (held) held.outerHTML = held.textContent;
}

function openLinked() {
  const section = document.getElementById(location.hash.slice(1));
  if (!section?.matches("section")) return;
  fillIn(section);
  section.scrollIntoView();
}

openLinked();
addEventListener("hashchange", openLinked);
addEventListener("beforeprint", () => document.querySelectorAll("section").forEach(fillIn));
filters.hidden = false;
filters.addEventListener("input", filter);
filters.addEventListener("submit", (event) => event.preventDefault());
addEventListener("pageshow", filter);
for (const button of table.tHead.querySelectorAll("button")) {
  button.addEventListener("click", () => sortBy(button.parentElement));
}
