// The page header, the leaderboard or one submission's mean scores, and the scores by frame.

const NAME_COLUMNS = ["team", "scene"];

const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

/** Return the columns to show, with their values and CSS classes. The ranking metric directly follows the names. */
function prepareColumns({ columns, rows }, hiddenNames) {
  const getSortKey = ({ name, direction }) => {
    if (name === summary.rankingMetric) return 1;
    return direction || ["device", "runs"].includes(name) ? 2 : 0;
  };
  return columns.filter(({ name }) => !hiddenNames.includes(name)).map((column) => {
    const values = rows.map((row) => row[column.name]).filter((value) => value != null);
    const classes = {
      text: typeof values[0] === "string",
      name: NAME_COLUMNS.includes(column.name),
      rank: column.name === "rank",
      team: column.name === "team",
      key: column.name === summary.rankingMetric,
    };
    return { ...column, values, className: Object.keys(classes).filter((name) => classes[name]).join(" ") };
  }).toSorted((first, second) => getSortKey(first) - getSortKey(second));
}

function createValueCell(column, row) {
  const value = row[column.name];
  const cell = createElement("td", { className: column.className });
  if (NAME_COLUMNS.includes(column.name)) cell.append(isolateText(value));
  else cell.append(column.name === "gain" ? formatGain(value) : formatValue(column, value));
  const standardDeviation = row[column.stdColumn];
  if (standardDeviation != null) cell.append(createElement("small", {}, `±\u00a0${formatValue(column, standardDeviation)}`));
  return cell;
}

/** All bars use one scale, from the lowest bound to the highest. */
function createIntervalCell(metricColumn, row) {
  const getBounds = (teamRow) => summary.intervalColumns.map((name) => teamRow[name]);
  const allBounds = summary.leaderboard.rows.filter(({ rank }) => rank).flatMap(getBounds);
  const start = Math.min(...allBounds);
  const span = Math.max(...allBounds) - start || 1;
  const [low, high] = getBounds(row);
  const bar = createElement("i");
  const mean = createElement("b");
  Object.assign(bar.style, { left: formatPercent((low - start) / span), width: formatPercent((high - low) / span) });
  mean.style.left = formatPercent((row[summary.rankingMetric] - start) / span);
  const caption = createElement("small", {}, `${formatValue(metricColumn, low)} to ${formatValue(metricColumn, high)}`);
  return createElement("td", { className: "interval" }, createElement("div", { className: "bar" }, bar, mean), caption);
}

function isBestValue(column, value) {
  if (!isRanking || !column.direction || column.values.length < 2) return false;
  const bestValue = column.direction === HIGHER_IS_BETTER ? Math.max(...column.values) : Math.min(...column.values);
  return formatValue(column, value) === formatValue(column, bestValue);
}

/** A note may end in the name of the next team. */
function createNote(note) {
  const [, text, nextTeam] = note.match(/^(.*?not separated from |.*)(.*)$/s);
  return createElement("small", {}, text, isolateText(nextTeam));
}

function createLeaderboardCells(columns, row) {
  if (row.rank === null) {
    const reason = createElement("td", { className: "reason", colSpan: columns.length - 2 }, createElement("span", {}, row.note));
    return [...columns.slice(0, 2).map((column) => createValueCell(column, row)), reason];
  }
  return columns.map((column, index) => {
    if (column.name === "interval") return createIntervalCell(columns[index - 1], row);
    const cell = createValueCell(column, row);
    cell.classList.toggle("best", isBestValue(column, row[column.name]));
    if (column.name === "team" && row.note) cell.append(createNote(row.note));
    return cell;
  });
}

function initLeaderboard() {
  const { rows } = summary.leaderboard;
  const table = getElement("board");
  const hasIntervals = rows[0][summary.intervalColumns[0]] != null;
  const columns = prepareColumns(summary.leaderboard, [...summary.intervalColumns, "note", ...(isRanking ? [] : ["rank", "team"])]);
  if (hasIntervals) {
    const intervalColumn = { name: "interval", heading: "95% interval", sortable: false };
    columns.splice(columns.findIndex(({ name }) => name === summary.rankingMetric) + 1, 0, intervalColumn);
  }
  getElement("about-intervals").hidden = !hasIntervals;
  getElement("about-m4").hidden = !summary.rankingMetric.startsWith("M4");
  getElement("about-runs").hidden = !("runs" in rows[0]);
  buildTable(table, columns, rows, (row) => createLeaderboardCells(columns, row), isRanking && {
    isSelectable: (row) => row.rank !== null,
    isSelected: (row) => row.team === view.team,
    select: (row) => navigateToView(getTeamChanges(row.team)),
  });
  for (const header of table.querySelectorAll("th.rank, th.team")) {
    trackSize(header, "width", table, header.matches(".rank") ? "--rank-width" : "--team-width");
  }
}

function initFrameTable() {
  const columns = prepareColumns(summary.frames, isRanking ? [] : ["team"]);
  const createCells = (row) => columns.map((column) => createValueCell(column, row));
  buildTable(getElement("frames"), columns, summary.frames.rows, createCells, {
    isSelectable: () => true,
    isSelected: (row) => matchesFrameRow(row, view),
    select(row) {
      navigateToView({ ...getFrameChanges(row.scene, row.gain), ...getTeamChanges(row.team) });
      getElement("wipe").focus({ preventScroll: true });
      scrollToElement(getElement("pictures"));
    },
  });
}

function initHeader() {
  const gains = [...new Set(summary.frames.rows.map((row) => row.gain))].filter((gain) => gain !== null);
  const gainList = new Intl.ListFormat("en").format(gains.toSorted((first, second) => first - second).map(String));
  getElement("title").append(...(isRanking ? ["Leaderboard"] : ["Scores of ", isolateText(summary.teams[0])]));
  document.title = getElement("title").textContent;
  getElement("subtitle").textContent = [
    isRanking && `${formatCount(summary.teams.length, "team")} ranked by ${summary.rankingMetric}`,
    formatCount(summary.scenes.length, "scene"),
    gains.length && `${gains.length > 1 ? "gains" : "gain"} of ${gainList} dB`,
  ].filter(Boolean).join(" · ");
}

function initScores() {
  document.body.classList.toggle("single", !isRanking);
  getElement("costs").hidden = getElement("about-costs").hidden = !summary.costPlot;
  if (summary.costPlot) getElement("cost-plot").src = summary.costPlot;
  initHeader();
  initLeaderboard();
  initFrameTable();
}
