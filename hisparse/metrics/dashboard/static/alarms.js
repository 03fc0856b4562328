// An alarm stays on the page until it is dismissed in this browser, and comes back if its fault does.
import { clock } from "./charts.js";

const STORE = "hisparse-dismissed";
const list = document.querySelector("#alarms");
const shown = new Map(); // Also those that a restarted server has forgotten.
const dismissed = () => JSON.parse(localStorage.getItem(STORE) ?? "{}");

function addAlarm(id, worker, onDismiss) {
  const row = list.appendChild(document.querySelector("#alarm").content.firstElementChild.cloneNode(true));
  row.querySelector("button").addEventListener("click", () => {
    localStorage.setItem(STORE, JSON.stringify({ ...dismissed(), [id]: shown.get(id).time }));
    shown.delete(id);
    row.remove();
    onDismiss();
  });
  shown.set(id, { row, worker });
  return shown.get(id);
}

// Returns the names of the workers that have one.
export function showAlarms(workers, onDismiss) {
  const seen = dismissed();
  for (const { name, alarms } of workers) {
    for (const { sentence, count, time } of alarms) {
      const id = JSON.stringify([name, sentence]);
      if (seen[id] === time || shown.get(id)?.time === time) continue;
      const alarm = Object.assign(shown.get(id) ?? addAlarm(id, name, onDismiss), { time });
      const text = `${name}: ${sentence} ${count.toLocaleString("en")} in all, last seen at ${clock(time)}.`;
      alarm.row.querySelector("span").textContent = text;
    }
  }
  return new Set([...shown.values()].map(({ worker }) => worker));
}
