// A sortable table with selectable rows.

const HIGHER_IS_BETTER = 1;
const collator = new Intl.Collator("en", { numeric: true });

function formatValue(column, value) {
  if (typeof value !== "number") return value ?? "";
  return value.toLocaleString("en", { minimumFractionDigits: column.decimals, maximumFractionDigits: column.decimals });
}

/** Compare in ascending order if `sign` is 1, or descending if it is -1. Missing values sort last in both. */
function compareValues(first, second, sign) {
  if (first == null || second == null) return (first == null) - (second == null);
  return sign * (typeof first === "string" ? collator.compare(first, second) : first - second);
}

/** The first click on a header sorts the best value first, and the next click reverses the order. */
function createHeaderCell(column, onSort) {
  const header = createElement("th", { scope: "col", className: column.className ?? "" });
  if (column.sortable === false) {
    header.append(column.heading);
    return header;
  }
  const isHigherBetter = column.direction === HIGHER_IS_BETTER;
  const [bestFirst, worstFirst] = isHigherBetter ? ["descending", "ascending"] : ["ascending", "descending"];
  const button = createElement("button", { type: "button" }, column.heading);
  if (column.direction) {
    button.append(isHigherBetter ? "\u00a0↑" : "\u00a0↓");
    button.title = `${isHigherBetter ? "Higher" : "Lower"} is better`;
  }
  header.append(button);
  header.onclick = () => {
    const order = header.ariaSort === bestFirst ? worstFirst : bestFirst;
    for (const sibling of header.parentNode.children) sibling.ariaSort = sibling === header ? order : null;
    onSort(order === "ascending" ? 1 : -1);
  };
  return header;
}

/** `rowElements` maps each row to its element. `selection` has `isSelectable(row)`, `isSelected(row)` and `select(row)`. */
function enableRowSelection(rowElements, selection) {
  const selectableRows = [...rowElements.keys()].filter(selection.isSelectable);
  for (const row of selectableRows) {
    const rowElement = Object.assign(rowElements.get(row), { className: "selectable", onclick: () => selection.select(row) });
    const name = rowElement.querySelector("bdi");
    const button = createElement("button", { type: "button" }); // makes the row reachable by keyboard
    name.replaceWith(button);
    button.append(name);
  }
  let selectedElement = null;
  addViewListener(() => {
    selectedElement?.removeAttribute("aria-current");
    selectedElement = rowElements.get(selectableRows.find(selection.isSelected));
    selectedElement?.setAttribute("aria-current", "true");
  });
}

/** Fill `table` with `createCells(row)` for each row. Sorting moves the elements, so that the selection persists. */
function buildTable(table, columns, rows, createCells, selection) {
  const rowElements = new Map(rows.map((row) => [row, createElement("tr", {}, ...createCells(row))]));
  const body = createElement("tbody");
  const appendRows = (orderedRows) => orderedRows.forEach((row) => body.append(rowElements.get(row)));
  const headers = columns.map((column) => createHeaderCell(column, (sign) => {
    appendRows(rows.toSorted((first, second) => compareValues(first[column.name], second[column.name], sign)));
    table.parentNode.scrollTop = 0;
  }));
  appendRows(rows);
  table.append(createElement("thead", {}, createElement("tr", {}, ...headers)), body);
  trackSize(table.tHead, "height", table, "--header-height");
  if (selection) enableRowSelection(rowElements, selection);
}
