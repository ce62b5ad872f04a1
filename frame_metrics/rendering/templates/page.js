// Adds search, sorting and the choice of model and metric to the tables of full_tables.py, and
// tells the reader which tables scroll. Text is only ever assigned through textContent.
"use strict";

const INITIAL_ROW_COUNT = 10;
const MIN_ADDED_ROW_COUNT = 500;
const MAX_FIXED_POINT = 1e15;

function createElement(tag, text, properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

// The counterpart of NumberFormat.format_value.
function createFormatter([decimals, isPercentage, isScientific]) {
  const fixedPoint = new Intl.NumberFormat("en-US", {
    minimumFractionDigits: decimals,
    maximumFractionDigits: decimals,
    roundingMode: "halfEven",
    signDisplay: "negative",
  });
  return (value) => {
    if (Number.isNaN(value)) return "undefined";
    if (!Number.isFinite(value)) return value > 0 ? "infinite" : "-infinite";
    if (isScientific || Math.abs(value) >= MAX_FIXED_POINT) {
      return value.toExponential(2).replace(/(e.)(\d)$/, "$10$2");
    }
    // toFixed gives the exact decimal expansion, so that ties round as they do in Python.
    const digits = fixedPoint.format((isPercentage ? 100 * value : value).toFixed(60));
    return isPercentage ? `${digits}%` : digits;
  };
}

function decodeValues(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Float64Array(bytes.buffer);
}

// Removes case and accents.
function normalizeText(text) {
  return text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "").toLowerCase();
}

function enhanceTable(root) {
  const { formats, keyOrder, outcomes } = JSON.parse(root.dataset.layout);
  const values = decodeValues(root.dataset.values);
  const [search, modelSelect, metricSelect] = root.querySelectorAll("input, select");
  const [status, moreButton] = root.querySelector(".paging").children;
  const table = root.querySelector("table");
  const headerRow = table.tHead.rows[0];
  const listNames = (select) => [...select.options].slice(0, -1).map((option) => option.text);
  const models = listNames(modelSelect);
  const metrics = listNames(metricSelect);
  const [dimension, ...staticTitles] = [...headerRow.cells].map((cell) => cell.firstChild?.data);
  const titles = [...metrics, ...staticTitles.slice(metrics.length - formats.length)];
  const labels = Array.from(table.querySelectorAll("tbody th"), (cell) => cell.textContent);
  const searchTexts = labels.map(normalizeText);
  const formatters = formats.map(createFormatter);
  const labelColumn = { id: "label", title: dimension, values: keyOrder };
  let sort = null;
  let maxRowCount = INITIAL_ROW_COUNT;

  function createColumn(measure, model) {
    const offset = (measure * models.length + model) * labels.length;
    return {
      id: `${measure},${model}`,
      title: titles[measure],
      model: models.length > 1 ? models[model] : "",
      values: values.subarray(offset, offset + labels.length),
      format: formatters[measure],
    };
  }

  function selectColumns() {
    const getIndices = (select, names) =>
      select.selectedIndex < names.length ? [select.selectedIndex] : [...names.keys()];
    const selectedModels = getIndices(modelSelect, models);
    const others = [...titles.keys()].slice(metrics.length);
    return [...getIndices(metricSelect, metrics), ...others].flatMap((measure) =>
      selectedModels.map((model) => createColumn(measure, model)),
    );
  }

  function selectRows() {
    const query = normalizeText(search.value).trim();
    const words = query.split(/\s+/);
    const rows = [...labels.keys()].filter((row) => words.every((word) => searchTexts[row].includes(word)));
    if (!sort) {
      // An exact match comes first, or store 7 would be lost among 17, 70 and 700.
      return rows.sort((left, right) => (searchTexts[right] === query) - (searchTexts[left] === query));
    }
    // Undefined values are last in both directions.
    const keys = sort.column.values;
    return rows.sort(
      (left, right) => isNaN(keys[left]) - isNaN(keys[right]) || sort.sign * (keys[left] - keys[right]) || 0,
    );
  }

  function createHeader(column) {
    const cell = createElement("th", "", { scope: "col" });
    const button = cell.appendChild(createElement("button", column.title, { type: "button" }));
    if (column.model) cell.append(createElement("small", column.model));
    const isSorted = sort?.column.id === column.id;
    if (isSorted) cell.setAttribute("aria-sort", sort.sign > 0 ? "ascending" : "descending");
    button.onclick = () => {
      const index = cell.cellIndex;
      sort = { column, sign: isSorted ? -sort.sign : column === labelColumn ? 1 : -1 };
      render();
      headerRow.cells[index].firstChild.focus();
    };
    return cell;
  }

  function render() {
    const columns = selectColumns();
    const rows = selectRows();
    const body = document.createElement("tbody");
    for (const row of rows.slice(0, maxRowCount)) {
      const cells = columns.map(({ id, values, format }) =>
        createElement("td", format(values[row]), { className: outcomes[`${id},${row}`] ?? "" }),
      );
      body.appendChild(createElement("tr", "")).append(createElement("th", labels[row], { scope: "row" }), ...cells);
    }
    headerRow.replaceChildren(...[labelColumn, ...columns].map(createHeader));
    table.tBodies[0].replaceWith(body);
    const [shown, matching] = [body.rows.length, rows.length].map((count) => count.toLocaleString("en-US"));
    const noun = search.value.trim() ? " matching" : "";
    status.textContent = rows.length ? `Showing ${shown} of ${matching}${noun}.` : "Nothing in this table matches.";
    moreButton.hidden = rows.length <= maxRowCount;
  }

  search.oninput = () => {
    maxRowCount = INITIAL_ROW_COUNT;
    render();
  };
  modelSelect.onchange = metricSelect.onchange = () => {
    // The sort follows its measure to the selected model, or else ends with its column.
    if (sort && sort.column !== labelColumn) {
      const columns = selectColumns();
      const column =
        columns.find(({ id }) => id === sort.column.id) ?? columns.find(({ title }) => title === sort.column.title);
      sort = column ? { ...sort, column } : null;
    }
    render();
  };
  moreButton.onclick = () => {
    maxRowCount += Math.max(MIN_ADDED_ROW_COUNT, maxRowCount);
    render();
  };
  for (const element of root.querySelectorAll(".controls, .paging")) element.hidden = false;
  render();
  return labels.length;
}

const fullTables = [...document.querySelectorAll("details.full")];
const segmentCounts = fullTables.map(enhanceTable);
fullTables[segmentCounts.indexOf(Math.max(...segmentCounts))]?.setAttribute("open", "");

for (const scroller of document.querySelectorAll(".scroll")) {
  const hint = createElement("p", "Scroll sideways for more columns.", { className: "note hint", hidden: true });
  scroller.after(hint);
  const observer = new ResizeObserver(() => {
    hint.hidden = !scroller.classList.toggle("overflowing", scroller.scrollWidth > scroller.clientWidth + 1);
  });
  observer.observe(scroller);
  observer.observe(scroller.firstElementChild);
  // A heat map starts at its latest periods.
  if (scroller.querySelector(".heat")) scroller.scrollLeft = scroller.scrollWidth;
}
