// The chosen worker's running and recent requests. A client's id reaches the page only through textContent.
import { UNITS, clock } from "./charts.js";

const TIMEOUT_MS = 5000;
const PHASES = ["queue", "import", "prefill", "decode", "preempted", "resume"];
const whole = (name) => (report) => report[name].toLocaleString("en");
const spent = (seconds) => UNITS.seconds(seconds || null);
const total = ({ seconds }) => Object.values(seconds).reduce((sum, part) => sum + part, 0);
const COLUMNS = {
  request: ({ id, choice }) => (choice ? `${id} #${choice}` : id),
  arrived: ({ arrived }) => clock(arrived),
  state: ({ state, transfer_error: cause }) => (cause ? `${state}; the transfer failed: ${cause}` : state),
  total: (report) => spent(total(report)),
  ...Object.fromEntries(PHASES.map((phase) => [phase, ({ seconds }) => spent(seconds[phase])])),
  prompt: whole("prompt_tokens"),
  reused: whole("cached_tokens"),
  generated: whole("generated_tokens"),
  misses: whole("fetched_rows"),
};

const panel = document.querySelector("#requests");
const [heading, filter, table] = ["h3", "input", "table"].map((name) => panel.querySelector(name));
const header = table.createTHead().insertRow();
const body = table.createTBody();
for (const name of Object.keys(COLUMNS)) header.appendChild(document.createElement("th")).textContent = name;
let shown = { worker: null, reports: [], fetching: false };

const write = (element, text) => element.textContent === text || (element.textContent = text); // Keeps a selection.

function draw() {
  const reports = shown.reports.filter(({ id }) => id.includes(filter.value.trim()));
  while (body.rows.length > reports.length) body.deleteRow(-1);
  reports.forEach((report, number) => {
    const row = body.rows[number] ?? body.insertRow();
    const longest = PHASES.find((phase) => report.seconds[phase] === Math.max(...Object.values(report.seconds)));
    Object.entries(COLUMNS).forEach(([name, words], place) => {
      const cell = row.cells[place] ?? row.insertCell();
      write(cell, words(report));
      cell.classList.toggle("longest", name === longest);
    });
  });
}

// A worker that keeps no such list gets no table.
export async function showRequests(worker, headers) {
  if (worker !== shown.worker) [shown, panel.hidden] = [{ worker, reports: [], fetching: false }, true];
  const own = shown;
  if (own.fetching) return;
  own.fetching = true;
  const options = { headers, signal: AbortSignal.timeout(TIMEOUT_MS) };
  const list = await fetch(`requests?worker=${encodeURIComponent(worker)}`, options)
    .then((reply) => (reply.ok ? reply.json() : null))
    .catch(() => null);
  own.fetching = false;
  if (own !== shown) return;
  panel.hidden = !list;
  if (!list) return;
  own.reports = list.requests;
  write(heading, `Requests: ${list.unfinished.toLocaleString("en")} unfinished, then the latest`);
  draw();
}

filter.addEventListener("input", draw);
