// Figures as people read them. A missing one is a dash.
const orDash = (show) => (value) => (value == null ? "–" : show(value));
const digits = (value, maximumSignificantDigits) =>
  value.toLocaleString("en", { maximumSignificantDigits });

export const count = orDash((value) => Math.round(value).toLocaleString("en"));
export const amount = orDash((value) => (value >= 100 ? count(value) : digits(value, 3)));
export const compact = orDash((value) => value.toLocaleString("en", { notation: "compact" }));
export const percent = orDash((share) => `${Math.round(share * 100)}%`);
export const bytes = orDash((value) =>
  value < 1e6 ? `${amount(value / 1e3)} kB` : `${amount(value / 1e6)} MB`,
);
export const money = orDash((value) =>
  value >= 0.1
    ? value.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 })
    : digits(value, 2),
);

export const duration = orDash((seconds) => {
  if (seconds > 0 && seconds < 1) return `${digits(seconds * 1000, seconds < 0.1 ? 2 : 3)} ms`;
  if (seconds < 300) return `${amount(seconds)} s`;
  if (seconds < 3600) return `${amount(seconds / 60)} min`;
  return `${amount(seconds / 3600)} h`;
});

export const secondsSince = (time) => Math.max(0, (Date.now() - new Date(time)) / 1000);

export const ago = orDash((time) => {
  const seconds = secondsSince(time);
  const units = [
    ["d", 86400],
    ["h", 3600],
    ["min", 60],
    ["s", 1],
  ];
  const [unit, length] = units.find(([, length]) => seconds >= length) ?? [];
  return unit ? `${Math.floor(seconds / length)} ${unit} ago` : "just now";
});

export const moment = orDash((time) =>
  new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" }),
);

/** A URL without its password. A user name that stands alone is likely a token, and goes too. */
export const masked = (url) => url?.replace(/^([^/]*\/\/(?:[^:/?#]*:)?)[^/?#]*@/, "$1•••@");

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const words = (name) => name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");

/** The options of a menu or of tabs: each of `names` with its label. */
export const named = (names, show = words) => Object.fromEntries(names.map((name) => [name, show(name)]));

/** A prompt is text, or an object. */
export const text = (value, indent) =>
  typeof value === "string" ? value : JSON.stringify(value, null, indent);
