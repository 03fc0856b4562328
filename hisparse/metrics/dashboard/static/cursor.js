// Lets a chart be read by keyboard. It is a slider over time, whose value is the figures of one moment.
import { clock } from "./charts.js";

const MOVES = { ArrowLeft: -1, ArrowRight: 1, PageDown: -30, PageUp: 30, Home: -Infinity, End: Infinity };

// Returns a function that takes each new history.
export function addCursor(element, readout, words) {
  let history = [];
  let time = Infinity; // It follows the latest point until it is moved back.
  const place = () => Math.max(history.findLastIndex((point) => point.time <= time), 0);

  function show() {
    const point = history[place()];
    const text = point ? `${clock(point.time)}: ${words(point).join(", ") || "nothing reported"}` : "";
    Object.assign(element, { ariaValueMax: history.length, ariaValueNow: place() + 1, ariaValueText: text });
    readout.textContent = text;
  }

  element.addEventListener("keydown", (event) => {
    if (!Object.hasOwn(MOVES, event.key) || event.altKey) return;
    event.preventDefault();
    time = history[Math.max(place() + MOVES[event.key], 0)]?.time ?? Infinity;
    show();
  });
  return (latest) => {
    history = latest;
    show();
  };
}
