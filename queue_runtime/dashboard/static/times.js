// Times in the reader's own zone. The server knows only UTC, and the zones of schedules.

const STYLE = { weekday: "short", day: "numeric", month: "short", year: "numeric" };
const CLOCK = { hour: "2-digit", minute: "2-digit", second: "2-digit", timeZoneName: "short" };

function written(iso, timeZone) {
  return new Date(iso).toLocaleString(undefined, { ...STYLE, ...CLOCK, timeZone });
}

export function showLocalTimes(root) {
  for (const time of root.querySelectorAll("time")) time.title = written(time.dateTime);
  for (const line of root.querySelectorAll("[data-local]")) {
    const { local, zone } = line.dataset;
    const here = written(local);
    if (!zone) line.textContent = here;
    else if (here !== written(local, zone)) line.textContent = `${here} here`;
  }
}
