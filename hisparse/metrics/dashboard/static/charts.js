// The charts: each turns a worker's history into an ECharts option, or null if there is nothing to draw.

const LEAST_SPAN_SECONDS = 30;
const COLOURS = ["#3b82f6", "#f59e0b", "#10b981", "#a855f7"];

const number = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });
const unit = (format) => (value) => (typeof value === "number" ? format(value) : "–");
const scaled = (value, names) => {
  const power = Math.min(Math.max(Math.floor(Math.log10(value) / 3), 0), names.length - 1);
  return number(value / 1000 ** power) + names[power];
};

export const UNITS = {
  count: unit((value) => scaled(value, ["", "k", "M"])),
  share: unit((value) => `${number(100 * value)}%`),
  seconds: unit((value) => (value < 1 ? `${number(1000 * value)} ms` : `${number(value)} s`)),
  rate: unit((value) => scaled(value, [" B/s", " kB/s", " MB/s", " GB/s"])),
};

const themed = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const clock = (seconds) => new Date(1000 * seconds).toLocaleTimeString("en-GB");
const text = () => ({ color: themed("faint"), fontSize: 11 });
const axis = (label) => ({
  axisLabel: { ...text(), hideOverlap: true, ...label },
  axisLine: { lineStyle: { color: themed("line") } },
  axisTick: { show: false },
});
const frame = (tooltip) => ({
  animation: false,
  grid: { left: 62, right: 14, top: 32, bottom: 24 },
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
        max: full ? 1 : null,
        interval: full ? 0.25 : null,
        minInterval: whole ? 1 : 0,
        splitNumber: 4,
        splitLine: { lineStyle: { color: themed("line") } },
        ...axis({ formatter: format }),
      },
      series,
    };
  };
  return { title, option };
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

const percentiles = (name) => ({ [`${name}_p50`]: "median", [`${name}_p99`]: "99th percentile" });

export const CHARTS = [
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
  lines(
    "Pool occupancy",
    UNITS.share,
    { gpu_used: "GPU used", gpu_held: "GPU held", host_used: "host used", host_held: "host held" },
  ),
  lines("Miss rate", UNITS.share, { miss_rate: "of selected rows" }),
  { title: "Miss rate by layer", option: heatMap },
  lines("Host link", UNITS.rate, { host_to_device_bytes: "to the GPU", device_to_host_bytes: "to the host" }),
  lines("Transfers", UNITS.rate, { received_bytes: "received", sent_bytes: "sent", spilled_bytes: "spilled" }),
  lines("Time per transfer", UNITS.seconds, percentiles("transfer")),
  lines("Events per second", UNITS.count, {
    spilled_pages: "spills",
    promoted_pages: "promotions",
    preemptions: "preemptions",
    transfer_failures: "failures",
  }),
];
