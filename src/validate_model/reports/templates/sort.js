for (const heading of document.querySelectorAll("#summary th")) {
  heading.addEventListener("click", () => {
    const body = heading.closest("table").tBodies[0];
    const ascending = heading.getAttribute("aria-sort") !== "ascending";
    const text = (row) => row.cells[heading.cellIndex].textContent;
    const order = (a, b) => text(a).localeCompare(text(b), undefined, { numeric: true });
    body.append(...[...body.rows].sort((a, b) => (ascending ? order(a, b) : order(b, a))));
    for (const other of heading.parentNode.children) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
  });
}
