// The charts: each turns a worker's history into an ECharts option, or null if there is nothing to draw,
// and one point of it into words.

const LEAST_SPAN_SECONDS = 30;
const COLOURS = ["#3b82f6", "#f59e0b", "#10b981", "#a855f7"];

const number = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });
const unit = (format) => (value) => (typeof value === "number" ? format(value) : "–");
const scaled = (value, base, names) => {
  const power = Math.max(names.findLastIndex((_, place) => value >= base ** place), 0);
  return number(value / base ** power) + names[power];
};

export const UNITS = {
  count: unit((value) => scaled(value, 1000, ["", "k", "M"])),
  share: unit((value) => `${number(100 * value)}%`),
  seconds: unit((value) => (value < 1 ? `${number(1000 * value)} ms` : `${number(value)} s`)),
  rate: unit((value) => scaled(value, 1024, [" B/s", " KiB/s", " MiB/s", " GiB/s"])),
};

const themed = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
export const clock = (seconds) => new Date(1000 * seconds).toLocaleTimeString("en-GB");
const text = () => ({ color: themed("faint"), fontSize: 11 });
const axis = (label) => ({
  axisLabel: { ...text(), hideOverlap: true, ...label },
  axisLine: { lineStyle: { color: themed("line") } },
  axisTick: { show: false },
});
const frame = (tooltip) => ({
  animation: false,
  grid: { left: 68, right: 14, top: 32, bottom: 24 },
  tooltip: {
    confine: true,
    backgroundColor: themed("card"),
    borderColor: themed("line"),
    textStyle: { color: themed("text"), fontSize: 12 },
    ...tooltip,
  },
});

// `labels` names the lines, by the value that each draws.
function lines(title, format, labels, { stacked, whole } = {}) {
  const option = (history, now) => {
    const series = Object.entries(labels)
      .map(([name, label], place) => ({
        type: "line",
        id: name,
        name: label,
        color: COLOURS[place],
        data: history.map((point) => [1000 * point.time, point.values[name] ?? null]),
        showSymbol: false,
        lineStyle: { width: stacked ? 0 : 1.5 },
        ...(stacked && { stack: "all", areaStyle: { opacity: 0.75 } }),
      }))
      .filter(({ data }) => data.some(([, value]) => value !== null));
    if (!series.length) return null;
    // A share is drawn up to 100%, unless it stays far below.
    const full = format === UNITS.share && series.some(({ data }) => data.some(([, value]) => value > 0.4));
    const most = Math.max(...series.flatMap(({ data }) => data.map(([, value]) => value)), 4);
    // Bytes get ticks at powers of two, which are round in their units.
    const interval = full ? 0.25 : format === UNITS.rate ? 2 ** Math.ceil(Math.log2(most / 4)) : null;
    return {
      ...frame({ trigger: "axis", valueFormatter: format }),
      legend: { top: 4, left: 0, padding: 2, icon: "roundRect", itemWidth: 8, itemHeight: 4, itemGap: 6, textStyle: text() },
      xAxis: {
        type: "time",
        min: 1000 * Math.min(history[0].time, now - LEAST_SPAN_SECONDS),
        max: 1000 * now,
        splitNumber: 3,
        ...axis({ formatter: "{HH}:{mm}:{ss}" }),
      },
      yAxis: {
        min: 0,
        max: interval && 4 * interval,
        interval,
        minInterval: whole ? 1 : 0,
        splitNumber: 4,
        splitLine: { lineStyle: { color: themed("line") } },
        ...axis({ formatter: format }),
      },
      series,
    };
  };
  const words = (point) => Object.entries(labels).map(([name, label]) => `${label} ${format(point.values[name])}`);
  return { title, option, words };
}

function heatMap(history) {
  const layers = [...new Set(history.flatMap((point) => Object.keys(point.miss_rate_by_layer)))];
  layers.sort((first, second) => first.localeCompare(second, "en", { numeric: true }));
  const data = history
    .flatMap((point, x) => layers.map((layer, y) => [x, y, point.miss_rate_by_layer[layer]]))
    .filter((cell) => typeof cell[2] === "number");
  if (!data.length) return null;
  const max = data.reduce((most, cell) => Math.max(most, cell[2]), 0.01);
  // A string would be taken for HTML, and a layer's name comes from the worker.
  const formatter = ({ value: [x, y, rate] }) =>
    Object.assign(document.createElement("span"), {
      textContent: `Layer ${layers[y]} at ${clock(history[x].time)}: ${UNITS.share(rate)}`,
    });
  return {
    ...frame({ formatter }),
    xAxis: { type: "category", data: history.map((point) => clock(point.time)), ...axis() },
    yAxis: { type: "category", data: layers, ...axis({ width: 52, overflow: "truncate" }) },
    visualMap: {
      min: 0,
      max,
      text: [UNITS.share(max), "0"],
      formatter: UNITS.share,
      textStyle: text(),
      orient: "horizontal",
      top: 0,
      right: 8,
      itemWidth: 8,
      itemHeight: 90,
      inRange: { color: ["#fef3c7", "#f59e0b", "#9f1239"] },
    },
    series: [{ type: "heatmap", id: "layers", data, progressive: 0 }],
  };
}

const layerWords = (point) =>
  Object.entries(point.miss_rate_by_layer).map(([layer, rate]) => `layer ${layer} ${UNITS.share(rate)}`);

const percentiles = (name) => ({ [`${name}_p50`]: "median", [`${name}_p99`]: "99th percentile" });

const SPEED = [
  lines("Tokens per second", UNITS.count, { generated_tokens: "generated", prefill_tokens: "prefilled" }),
  lines("Time per token", UNITS.seconds, percentiles("time_per_token")),
  lines("Time to first token", UNITS.seconds, percentiles("time_to_first_token")),
  lines(
    "Where step time goes",
    UNITS.share,
    { decode_share: "decode", fetch_share: "waiting for rows", prefill_share: "prefill" },
    { stacked: true },
  ),
  lines("Requests", UNITS.count, { running: "running", waiting: "waiting", importing: "importing" }, { whole: true }),
];

const MEMORY = [
  lines(
    "Pool occupancy",
    UNITS.share,
    { gpu_used: "GPU used", gpu_held: "GPU held", host_used: "host used", host_held: "host held" },
  ),
  lines("Miss rate", UNITS.share, { miss_rate: "of selected rows" }),
  { title: "Miss rate by layer", option: heatMap, words: layerWords },
  lines("Host link", UNITS.rate, { host_to_device_bytes: "to the GPU", device_to_host_bytes: "to the host" }),
  lines("Events per second", UNITS.count, {
    spilled_pages: "spills",
    promoted_pages: "promotions",
    preemptions: "preemptions",
    transfer_failures: "failures",
  }),
];

const TRANSFERS = [
  lines("Transfers", UNITS.rate, { received_bytes: "received", sent_bytes: "sent", spilled_bytes: "spilled" }),
  lines("Time per transfer", UNITS.seconds, percentiles("transfer")),
];

export const VIEWS = { all: [...SPEED, ...MEMORY, ...TRANSFERS], speed: SPEED, memory: MEMORY, transfers: TRANSFERS };
