// Build the `known` tensor from times and texts, and check that against the file's worked case.

const DAY = 86_400_000;

/** The local clock's reading, as a Date whose UTC fields hold it. A bare time is local already. */
function onTheClock(time, zone) {
  const text = time.replace(" ", "T");
  if (!/T.*(Z|[+-]\d\d:?\d\d)$/.test(text)) return new Date(text.includes("T") ? `${text}Z` : text);
  if (!zone) return new Date(text.replace(/(Z|[+-]\d\d:?\d\d)$/, "Z"));
  const offset = zone.match(/^UTC([+-]\d\d:\d\d)$/)?.[1];
  if (offset) return new Date(Date.parse(text) - Date.parse(`1970-01-01T00:00${offset}`));
  return new Date(`${new Date(text).toLocaleString("sv", { timeZone: zone }).replace(" ", "T")}Z`);
}

function calendar(clock, holidays) {
  const weekday = (clock.getUTCDay() + 6) % 7; // Monday is 0
  const values = { minute: clock.getUTCMinutes(), hour: clock.getUTCHours(), weekday };
  Object.assign(values, { day: clock.getUTCDate(), month: clock.getUTCMonth() + 1 });
  if (!holidays) return values;
  const year = clock.getUTCFullYear();
  if (year < holidays.first_year || year > holidays.last_year) throw new Error(`no holidays are listed for ${year}`);
  const away = holidays.dates.map((date) => Date.parse(date) / DAY - Math.floor(clock / DAY));
  const count = (first, end) => Math.min(away.filter((days) => first <= days && days < end).length, 6);
  return {
    ...values,
    "public holiday": count(0, 1) ? 1 : count(1, 2) ? 2 : count(-1, 0) ? 3 : 0,
    "day off": Number(count(0, 1) > 0 || holidays.weekend.includes(weekday)),
    "holidays ahead": count(0, holidays.span),
    "holidays behind": count(-holidays.span, 0),
  };
}

/** Encode the last `rows` of each column. Without `times`, the calendar must be among them. */
export function encodeKnown(table, columns, times, rows) {
  const calendars = times?.slice(-rows).map((time) => calendar(onTheClock(time, table.timezone), table.holidays));
  const encoded = (table.known ?? []).map(({ name, kind, categories }) => {
    const fromTimes = kind === "calendar" && calendars?.map((values) => values[name]);
    const given = fromTimes || (columns[name]?.slice(-rows) ?? []);
    const isValid = kind === "number" ? Number.isFinite : (one) => categories.includes(one);
    if (given.length < rows || !given.every(isValid)) throw new Error(`known value ${name} needs ${rows} valid entries`);
    return kind === "category" ? given.map((one) => categories.indexOf(one)) : given;
  });
  return Array.from({ length: rows }, (_, row) => encoded.map((column) => column[row]));
}

export function checkWorkedCase({ table, self_test: { worked_case: worked } }) {
  if (!worked) return; // files of release 0.2 have none
  const made = encodeKnown(table, worked.columns, worked.times, worked.times.length);
  if (JSON.stringify(made) !== JSON.stringify(worked.known)) throw new Error("the worked case failed");
}
