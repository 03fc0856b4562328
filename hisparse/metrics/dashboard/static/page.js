// Polls for the data and fills in the page. A worker's words reach it only through textContent.
import { CHARTS, UNITS } from "./charts.js";

const VERSION = 1;
const PERIOD_MS = 1000;
const FIGURES = [
  ["generated_tokens", "tokens/s", UNITS.count],
  ["time_per_token_p50", "per token", UNITS.seconds],
  ["miss_rate", "misses", UNITS.share],
  ["running", "running", UNITS.count],
];

const find = (selector, parent = document) => parent.querySelector(selector);
const add = (template, parent) => parent.appendChild(find(template).content.firstElementChild.cloneNode(true));

let chosen = 0;
let key = sessionStorage.getItem("hisparse-key");
let latest = 0; // Only the latest refresh may draw, and go on.

const plots = CHARTS.map((chart) => {
  const section = add("#chart", find("#charts"));
  find("h3", section).textContent = find(".plot", section).ariaLabel = chart.title;
  return { chart, section, instance: null };
});

function addCard(number) {
  const card = add("#worker", find("#workers"));
  for (const [, label] of FIGURES) find("small", add("#figure", find(".figures", card))).textContent = label;
  card.addEventListener("click", () => {
    chosen = number;
    refresh();
  });
  return card;
}

function showWorkers(workers) {
  const cards = find("#workers").children;
  while (cards.length > workers.length) cards[workers.length].remove();
  workers.forEach((worker, number) => {
    const card = cards[number] ?? addCard(number);
    card.dataset.state = worker.state;
    card.ariaPressed = number === chosen;
    for (const part of ["name", "about", "state", "sentence"]) find(`.${part}`, card).textContent = worker[part];
    FIGURES.forEach(([name, , unit], place) => {
      card.querySelectorAll(".figures b")[place].textContent = unit(worker.values[name]);
    });
  });
  find("#chosen").textContent = workers[chosen].name;
}

function showCharts(history, now) {
  for (const plot of plots) {
    if (!plot.instance) {
      const element = find(".plot", plot.section);
      plot.instance = echarts.init(element);
      new ResizeObserver(() => plot.instance.resize()).observe(element);
    }
    const option = plot.chart.option(history, now);
    find(".empty", plot.section).hidden = Boolean(option);
    if (option) plot.instance.setOption(option, { replaceMerge: ["series"] });
    else plot.instance.clear();
  }
}

function notify(text, lost = false) {
  find("#notice").textContent = text;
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
  let reply, data;
  try {
    reply = await fetch(`dashboard/data?worker=${chosen}`, {
      headers: key ? { Authorization: `Bearer ${key}` } : {},
      signal: AbortSignal.timeout(5 * PERIOD_MS),
    });
    data = reply.ok ? await reply.json() : null;
  } catch {
    data = null;
  }
  if (own !== latest) return;
  if (reply?.status === 401) return askForKey("That is not the server's API key.");
  setTimeout(() => own === latest && refresh(), PERIOD_MS);
  if (reply?.status === 404) chosen = 0; // It has restarted with fewer workers.
  if (!data) return notify("Unreachable: this page's server does not answer. These figures are old.", true);
  if (data.version !== VERSION) return notify("The server has changed. Reload this page.", true);
  notify("Live. Rates and percentiles are over the last 5 seconds.");
  find("main").hidden = false;
  showWorkers(data.workers);
  showCharts(data.history, data.time);
}

find("#key").addEventListener("submit", (event) => {
  event.preventDefault();
  key = find("#key input").value;
  sessionStorage.setItem("hisparse-key", key);
  find("#key").hidden = true;
  refresh();
});

if ("needsKey" in document.body.dataset && !key) askForKey("This server needs its API key.");
else refresh();
