// Sorts and filters the table of layers. The page reads the same without it.
const body = document.querySelector("tbody");
const rows = body ? [...body.rows] : [];

for (const button of document.querySelectorAll("th button")) {
  button.addEventListener("click", () => {
    const heading = button.parentElement;
    const reverse = { ascending: -1, descending: 1 }[heading.getAttribute("aria-sort")];
    const order = reverse ?? Number(button.dataset.order);
    const key = (row) => {
      const value = row.cells[heading.cellIndex].dataset.value;
      return value === "" ? Number.MAX_VALUE : order * Number(value);
    };
    body.append(...[...rows].sort((a, b) => key(a) - key(b)));
    document.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", order > 0 ? "ascending" : "descending");
  });
}

document.querySelector("input")?.addEventListener("input", (event) => {
  const wanted = event.target.value.toLowerCase();
  for (const row of rows) row.hidden = !row.cells[1].textContent.toLowerCase().includes(wanted);
});
