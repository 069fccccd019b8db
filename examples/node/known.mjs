// Build the `known` tensor from times and texts, and check that against the file's worked case.

const DAY = 86_400_000; // This is in milliseconds.
const MOST_HOLIDAYS_COUNTED = 6;
const OFFSET = /(Z|[+-]\d\d:?\d\d)$/;

/** Return the local clock's reading, as a Date whose UTC fields hold it. */
function onTheClock(time, zone) {
  const text = time.replace(" ", "T");
  if (!text.includes("T")) return new Date(text);
  // A time with no offset is local already, and so is any time if the model has no zone.
  if (!OFFSET.test(text)) return new Date(`${text}Z`);
  if (!zone) return new Date(text.replace(OFFSET, "Z"));
  const fixedOffset = zone.match(/^UTC([+-]\d\d:\d\d)$/)?.[1];
  if (fixedOffset) return new Date(Date.parse(text) - Date.parse(`1970-01-01T00:00${fixedOffset}`));
  // Swedish writes a time as ISO 8601 does, but with a space for the T.
  const local = new Date(text).toLocaleString("sv", { timeZone: zone });
  return new Date(`${local.replace(" ", "T")}Z`);
}

/** Return what the holidays make of one reading of the clock. */
function holidayValues(clock, weekday, holidays) {
  const year = clock.getUTCFullYear();
  if (year < holidays.first_year || year > holidays.last_year) {
    throw new Error(`no holidays are listed for ${year}`);
  }
  const today = Math.floor(clock / DAY);
  const daysAway = holidays.dates.map((date) => Date.parse(date) / DAY - today);
  const count = (start, stop) => {
    const within = daysAway.filter((days) => start <= days && days < stop);
    return Math.min(within.length, MOST_HOLIDAYS_COUNTED);
  };
  // This is 1 on a holiday, 2 on the day before, 3 on the day after, and otherwise 0.
  const nearness = 1 + [count(0, 1), count(1, 2), count(-1, 0)].findIndex((found) => found > 0);
  return {
    "public holiday": nearness,
    "day off": Number(count(0, 1) > 0 || holidays.weekend.includes(weekday)),
    "holidays ahead": count(0, holidays.span),
    "holidays behind": count(-holidays.span, 0),
  };
}

/** Return every known value of the calendar, by name, for one reading of the clock. */
function calendar(clock, holidays) {
  // JavaScript counts weekdays from Sunday, and the model from Monday.
  const weekday = (clock.getUTCDay() + 6) % 7;
  return {
    minute: clock.getUTCMinutes(),
    hour: clock.getUTCHours(),
    weekday,
    day: clock.getUTCDate(),
    month: clock.getUTCMonth() + 1,
    ...(holidays && holidayValues(clock, weekday, holidays)),
  };
}

/** Return one value as the model reads it, or undefined if it is not valid. */
function encode(value, { kind, categories }) {
  if (kind === "number") return Number.isFinite(value) ? value : undefined;
  if (!categories.includes(value)) return undefined;
  return kind === "category" ? categories.indexOf(value) : value;
}

/**
 * Encode the last `rows` of each column, as [rows][features]. The first `mayBeAbsent` of those rows
 * may hold null. Without `times`, the calendar's values must be among the columns.
 */
export function encodeKnown(table, columns, times, rows, mayBeAbsent = 0) {
  const calendars = times
    ?.slice(-rows)
    .map((time) => calendar(onTheClock(time, table.timezone), table.holidays));
  const encoded = (table.known ?? []).map((feature) => {
    const given =
      feature.kind === "calendar" && calendars
        ? calendars.map((values) => values[feature.name])
        : (columns[feature.name]?.slice(-rows) ?? []);
    const column = given.map((value, row) =>
      value === null && row < mayBeAbsent ? NaN : encode(value, feature),
    );
    if (column.length < rows || column.includes(undefined)) {
      throw new Error(`known value ${feature.name} needs ${rows} valid entries`);
    }
    return column;
  });
  return Array.from({ length: rows }, (_, row) => encoded.map((column) => column[row]));
}

/** Check this file's encoding against the model's worked case. Release 0.2 wrote none. */
export function checkWorkedCase({ table, self_test: { worked_case: worked } }) {
  if (!worked) return;
  const made = encodeKnown(table, worked.columns, worked.times, worked.times.length);
  if (JSON.stringify(made) !== JSON.stringify(worked.known)) {
    throw new Error("the worked case failed");
  }
}
