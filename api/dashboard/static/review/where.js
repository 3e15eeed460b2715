// The filter on columns, as a user types it: `color = red & Way=up`.
const QUOTED = String.raw`"(?:[^"\\]|\\.)*"`;
// An & ends a term only if another name and its = follow, so that `team=R&D` is one.
const TERM = new RegExp(`(?:${QUOTED}|[^&]|&(?![^&=]+=))+`, "g");
const PAIR = new RegExp(String.raw`^\s*(${QUOTED}|[^=]*?)\s*(?:==?\s*(.*?))?\s*$`, "s");

/** Writes a term that means exactly this name and value. */
export const termOf = (name, value) => [name, String(value)].map(quoted).join("=");

/**
 * Returns the API's `pairs`, or the `mistake` in the text. `rows` are a sample of the batch. They
 * give a name or a value its right case, and a value that stands alone its column.
 */
export function readWhere(typed, rows) {
  const known = rows.flatMap(({ job }) => Object.entries({ ...job?.request, ...job?.metadata }));
  const cells = known.filter(([, value]) => typeof value !== "object").map(([name, value]) => [name, String(value)]);
  const pairs = [];
  for (const term of typed.match(TERM) ?? []) {
    const [name, value] = term.match(PAIR).slice(1).map(unquoted);
    const pair = value === undefined ? withColumn(name, cells) : respelt(name, value, cells);
    if (!pair?.[0]) return { mistake: `Give “${term.trim()}” its column, as in color=red` };
    pairs.push(pair.join("="));
  }
  return { pairs };
}

function withColumn(value, cells) {
  const matches = cells.filter((cell) => isAlike(cell[1], value));
  return new Set(matches.map(([name]) => name)).size === 1 ? respelt(matches[0][0], value, cells) : null;
}

function respelt(typedName, value, cells) {
  const name = closest(typedName, cells.map((cell) => cell[0]));
  return [name, closest(value, cells.filter((cell) => cell[0] === name).map((cell) => cell[1]))];
}

const isAlike = (one, other) => one.toLowerCase() === other.toLowerCase();
const closest = (typed, known) => (known.includes(typed) ? typed : (known.find((text) => isAlike(text, typed)) ?? typed));
const quoted = (text) => (/[&="]|^\s|\s$|^$/.test(text) ? JSON.stringify(text) : text);

function unquoted(text) {
  try {
    return text?.startsWith('"') ? JSON.parse(text) : text?.replace(/^'(.*)'$/, "$1");
  } catch {
    return text;
  }
}
