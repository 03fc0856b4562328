// Polls for the data and fills in the page. A worker's words reach it only through textContent.
import { showAlarms } from "./alarms.js";
import { UNITS, VIEWS } from "./charts.js";
import { addCursor } from "./cursor.js";
import { showRequests } from "./requests.js";

const VERSION = 1;
const PERIOD_MS = 1000;
const FIGURES = [
  ["generated_tokens", "tokens/s", UNITS.count],
  ["time_per_token_p50", "per token", UNITS.seconds],
  ["miss_rate", "misses", UNITS.share],
  ["running", "running", UNITS.count],
  ["waiting", "waiting", UNITS.count],
];
const PARTS = ["name", "about", "offload", "state", "sentence"];

const find = (selector, parent = document) => parent.querySelector(selector);
const add = (template, parent) => parent.appendChild(find(template).content.firstElementChild.cloneNode(true));

// The address holds the chosen worker and view, so that a link or a reload shows the same.
const chosen = (name) => new URLSearchParams(location.search).get(name);
let key = sessionStorage.getItem("hisparse-key");
let latest = 0; // Only the latest refresh may draw, and go on.
let missing = null; // A worker that the address named, and that the server does not know.

function choose(name, value) {
  const url = new URL(location);
  url.searchParams.set(name, value);
  if (value !== chosen(name)) history.pushState(null, "", url);
  missing = null;
  refresh();
}

const plots = VIEWS.all.map((chart) => {
  const section = add("#chart", find("#charts"));
  const element = find(".plot", section);
  find("h3", section).textContent = element.ariaLabel = chart.title;
  return { chart, section, element, instance: null, read: addCursor(element, find(".readout", section), chart.words) };
});

for (const view of Object.keys(VIEWS)) {
  const button = add("#view", find("#views"));
  button.textContent = view;
  button.addEventListener("click", () => choose("view", view));
}

function addCard() {
  const card = add("#worker", find("#workers"));
  for (const [, label] of FIGURES) find("small", add("#figure", find(".figures", card))).textContent = label;
  card.addEventListener("click", () => choose("worker", find(".name", card).textContent));
  return card;
}

function showWorkers(workers, name) {
  const cards = find("#workers").children;
  const alarmed = showAlarms(workers, refresh);
  while (cards.length > workers.length) cards[workers.length].remove();
  workers.forEach((worker, number) => {
    const card = cards[number] ?? addCard();
    const state = alarmed.has(worker.name) && worker.state !== "unreachable" ? "alarm" : worker.state;
    const words = { ...worker, state, offload: worker.offload && `offload ${worker.offload}` };
    card.dataset.state = state;
    card.ariaPressed = worker.name === name;
    for (const part of PARTS) find(`.${part}`, card).textContent = words[part];
    FIGURES.forEach(([figure, , unit], place) => {
      card.querySelectorAll(".figures b")[place].textContent = unit(worker.values[figure]);
    });
  });
  find("#chosen").textContent = name;
}

function showCharts(points, now) {
  const view = Object.hasOwn(VIEWS, chosen("view")) ? chosen("view") : "all";
  for (const button of find("#views").children) button.ariaPressed = button.textContent === view;
  for (const plot of plots) {
    plot.section.hidden = !VIEWS[view].includes(plot.chart);
    if (plot.section.hidden) continue;
    if (!plot.instance) {
      plot.instance = echarts.init(plot.element);
      new ResizeObserver(() => plot.section.hidden || plot.instance.resize()).observe(plot.element);
    }
    const option = plot.chart.option(points, now);
    find(".empty", plot.section).hidden = Boolean(option);
    if (option) plot.instance.setOption(option, { replaceMerge: ["series"] });
    else plot.instance.clear();
    plot.read(points);
  }
}

function notify(text, lost = false) {
  if (find("#notice").textContent !== text) find("#notice").textContent = text; // Or it is read out again.
  document.body.classList.toggle("lost", lost);
}

function askForKey(text) {
  notify(text);
  find("main").hidden = true;
  find("#key").hidden = false;
  find("#key input").focus();
}

async function refresh() {
  const own = ++latest;
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  let reply, data;
  try {
    reply = await fetch(`dashboard/data?worker=${encodeURIComponent(chosen("worker") ?? 0)}`, {
      headers,
      signal: AbortSignal.timeout(5 * PERIOD_MS),
    });
    data = reply.ok ? await reply.json() : null;
  } catch {
    data = null;
  }
  if (own !== latest) return;
  if (reply?.status === 401) return askForKey("That is not the server's API key.");
  if (reply?.status === 404 && chosen("worker") !== null) {
    missing = chosen("worker");
    const url = new URL(location);
    url.searchParams.delete("worker");
    history.replaceState(null, "", url);
    return refresh();
  }
  setTimeout(() => own === latest && refresh(), PERIOD_MS);
  if (!data) return notify("Unreachable: this page's server does not answer. These figures are old.", true);
  if (data.version !== VERSION) return notify("The server has changed. Reload this page.", true);
  const unknown = missing === null ? "" : ` There is no worker named ${missing}.`;
  notify(`Live. Rates and percentiles are over the last 5 seconds. Arrow keys read a chart.${unknown}`);
  find("main").hidden = false;
  showWorkers(data.workers, data.chosen);
  showCharts(data.history, data.time);
  showRequests(data.chosen, headers);
}

find("#key").addEventListener("submit", (event) => {
  event.preventDefault();
  key = find("#key input").value;
  sessionStorage.setItem("hisparse-key", key);
  find("#key").hidden = true;
  refresh();
});

addEventListener("popstate", refresh);

if ("needsKey" in document.body.dataset && !key) askForKey("This server needs its API key.");
else refresh();
