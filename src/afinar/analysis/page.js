const byText = new Intl.Collator("en", { numeric: true }).compare;

function compare(first, second) {
  if (!("value" in first.dataset)) return byText(first.textContent, second.textContent);
  const [a, b] = [Number(first.dataset.value), Number(second.dataset.value)];
  return (a > b) - (a < b);
}

for (const heading of document.querySelectorAll(".sortable th")) {
  heading.addEventListener("click", () => {
    const sign = heading.ariaSort === "ascending" ? -1 : 1;
    for (const other of heading.parentElement.cells) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    const body = heading.closest("table").tBodies[0];
    const column = heading.cellIndex;
    const rows = [...body.rows].sort((a, b) => sign * compare(a.cells[column], b.cells[column]));
    for (const row of rows) body.append(row);
  });
}
