const data = JSON.parse(document.getElementById("data").textContent);
const PALETTE = ["#c2410c", "#1d4ed8", "#15803d", "#7e22ce", "#a16207", "#0e7490"];
const MAX_CURVES = 300;
const linkedCharts = [];
const rows = [...document.querySelectorAll("#board tbody tr")];

// Plotly interprets some HTML tags and `%{...}` in any string, so user text is escaped.
const escapeText = (value) => String(value).replace(/[&<>]/g, (char) => `&#${char.charCodeAt(0)};`).replaceAll("%{", "%&#123;");
const describeTrial = (trial) => `<b>${trial.row + 1}. </b>${trial.lines.map(escapeText).join("<br>")}`;

function buildAxis({ name, type, categories }) {
  const order = categories && { categoryorder: "array", categoryarray: categories.map(escapeText) };
  return { title: { text: escapeText(name), standoff: 6 }, type, automargin: Boolean(categories), zeroline: false, exponentformat: "e", minorloglabels: "complete", ...order };
}

function addChart(containerId, title, x, y, buildTraces, isSelectable) {
  const figure = document.getElementById(containerId).appendChild(document.createElement("figure"));
  figure.appendChild(document.createElement("figcaption")).textContent = title;
  const chart = figure.appendChild(document.createElement("div"));
  const drawTrials = (trials) =>
    Plotly.react(
      chart,
      buildTraces(trials),
      {
        xaxis: buildAxis(x),
        yaxis: buildAxis(y),
        height: 300,
        margin: { l: 66, r: 10, t: 30, b: 44 },
        font: { size: 12 },
        legend: { orientation: "h", y: 1, yanchor: "bottom" },
        hovermode: "closest",
        hoverlabel: { align: "left", bgcolor: "white", font: { color: "#1f2937" } },
        dragmode: isSelectable && matchMedia("(pointer: fine)").matches && "select", // On touch screens, a drag scrolls the page.
      },
      { displayModeBar: false, responsive: true },
    );
  return () => {
    drawTrials(data.trials);
    if (!isSelectable) return;
    linkedCharts.push({ chart, drawTrials });
    chart.on("plotly_selected", (event) => event?.points.length && applySelection(new Set(event.points.map((x) => x.customdata)), chart));
    chart.on("plotly_deselect", () => applySelection(null));
  };
}

function applySelection(selectedRows, sourceChart) {
  const trials = data.trials.filter((trial) => !selectedRows || selectedRows.has(trial.row));
  for (const { chart, drawTrials } of linkedCharts) if (chart !== sourceChart) drawTrials(trials);
  rows.forEach((row, index) => (row.hidden = Boolean(selectedRows) && !selectedRows.has(index)));
  document.getElementById("chosen").hidden = !selectedRows;
  document.getElementById("count").textContent = selectedRows?.size;
}

const hover = { hovertemplate: `%{text}<br><b>${escapeText(data.metric.name)}: %{y:.4g}</b><extra></extra>` };

function buildMarkerTrace(name, trials, x, color, overrides = {}) {
  const columns = { x: trials.map(x), y: trials.map((trial) => trial.score), text: trials.map(describeTrial) };
  const marker = { color, size: data.trials.length > 300 ? 5 : 9, opacity: 0.8 };
  return { name, mode: "markers", marker, customdata: trials.map((trial) => trial.row), ...columns, ...hover, ...overrides };
}

function buildLineTrace(name, trials, color, width) {
  const trace = { name, x: [], y: [], text: [], customdata: [], line: { color, width }, marker: { size: 2 * width + 1 } };
  for (const trial of trials) {
    const hoverText = describeTrial(trial);
    for (const [x, y] of trial.curves.flatMap((curve) => [...curve, [null, null]])) {
      trace.x.push(x), trace.y.push(y), trace.text.push(hoverText), trace.customdata.push(trial.row);
    }
  }
  return { mode: "lines+markers", ...trace, ...hover };
}

// Plot the 10 best trials and an evenly spaced sample of the rest, coloured by rank.
function buildLearningCurveTraces(trials) {
  const step = Math.ceil(trials.length / MAX_CURVES);
  const others = trials.filter((trial, index) => trial.row && (index < 10 || index % step === 0));
  const getTercile = (trial) => Math.floor((3 * trial.row) / data.trials.length);
  const groups = ["best third", "middle", "worst third"].map((name, index) =>
    buildLineTrace(name, others.filter((trial) => getTercile(trial) === index), [PALETTE[1], "#5eb5a8", "#c4c8cf"][index], 1),
  );
  return [...groups.reverse(), buildLineTrace("winner", trials.filter((trial) => !trial.row), PALETTE[0], 2.5)];
}

const groupByStatus = (x) => (trials) => [
  buildMarkerTrace("stopped early", trials.filter((trial) => trial.row && !trial.completed), x, "#9ca3af"),
  buildMarkerTrace("completed", trials.filter((trial) => trial.row && trial.completed), x, PALETTE[1]),
  buildMarkerTrace("winner", trials.filter((trial) => !trial.row), x, PALETTE[0]),
];

const groupByFront = (x) => (trials) => [
  buildMarkerTrace("others", trials.filter((trial) => !trial.pareto), x, "#9ca3af"),
  buildMarkerTrace("Pareto front", trials.filter((trial) => trial.pareto).sort((a, b) => x(a) - x(b)), x, PALETTE[0], {
    mode: data.others.length > 1 ? "markers" : "lines+markers",
    line: { shape: "hv", width: 1 },
  }),
];

function addPicture(containerId, { title, x, y, series }) {
  const labels = series.map(({ label }) => label);
  const traces = series.map(({ label, points }, index) => ({
    name: escapeText(label),
    x: points.map((point) => point[0]),
    y: points.map((point) => point[1]),
    mode: points.length > 1 ? "lines" : "markers",
    line: { color: PALETTE[[...new Set(labels)].indexOf(label) % PALETTE.length], width: labels.filter((x) => x === label).length > 2 ? 1 : 2 },
    legendgroup: label,
    showlegend: Boolean(label) && labels.indexOf(label) === index,
  }));
  return addChart(containerId, title, { name: x }, { name: y }, () => traces, false);
}

const toAxisValue = (axis, value) => (axis.type === "category" ? escapeText(value) : value);
// All figures are added to the DOM before any is drawn, so that their widths are final.
[
  addChart("search", "Learning curves", { name: "epoch" }, data.metric, buildLearningCurveTraces, true),
  ...data.others.map((x, index) => addChart("search", `${data.metric.name} against ${x.name}`, x, data.metric, groupByFront((trial) => trial.others[index]), true)),
  ...data.parameters.map((x, index) => addChart("search", x.name, x, data.metric, groupByStatus((trial) => toAxisValue(x, trial.parameters[index])), true)),
  ...data.progress.map((picture) => addPicture("search", picture)),
  ...data.pictures.map((picture) => addPicture("pictures", picture)),
].forEach((drawChart) => drawChart());

document.getElementById("all").onclick = () => applySelection(null);
document.querySelectorAll("#board th").forEach((header, column, headers) => {
  header.firstElementChild.onclick = () => {
    const sign = header.ariaSort === "ascending" ? -1 : 1;
    headers.forEach((other) => (other.ariaSort = null));
    header.ariaSort = sign > 0 ? "ascending" : "descending";
    const cells = rows.map((row) => ({ row, text: row.cells[column].textContent.trim().replace(/[=*]+$/, "") }));
    const filledCells = cells.filter((cell) => cell.text !== "-");
    const isNumeric = filledCells.every((cell) => Number.isFinite(Number(cell.text)));
    const compareText = new Intl.Collator("en", { numeric: true }).compare;
    filledCells.sort((a, b) => sign * (isNumeric ? a.text - b.text : compareText(a.text, b.text)));
    document.querySelector("#board tbody").replaceChildren(...[...filledCells, ...cells.filter((cell) => cell.text === "-")].map((cell) => cell.row));
  };
});
