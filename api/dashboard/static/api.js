// Calls to the API, with the key that this tab holds. Paths are relative, for a proxy's prefix.
import { useEffect, useLayoutEffect, useRef, useState } from "./html.js";

const PATIENCE_MS = 20_000;
const REST_FACTOR = 4;
const LONGEST_REST_MS = 5000;

export const key = {
  get: () => sessionStorage.getItem("reelq-key"),
  set: (value) => sessionStorage.setItem("reelq-key", value),
};

/** Who is signed in: its `tenant`, `admin`, `read_only`, `key_id` and `max_priority`. */
export const caller = {};

/** What the pages remember until the tab closes or its user signs out. */
export const session = {
  get: (name) => JSON.parse(sessionStorage.getItem(`reelq ${name}`)),
  set(name, value) {
    try {
      sessionStorage.setItem(`reelq ${name}`, JSON.stringify(value));
    } catch {} // When the storage is full, the pages go on working without it.
    return value;
  },
  /** Forgets what a former user has left, except the decisions that its tenant has yet to send. */
  forget() {
    const names = Object.keys(sessionStorage).filter((name) => /^reelq (?!unsent )/.test(name));
    for (const name of names) sessionStorage.removeItem(name);
  },
};

/**
 * Announces `answered` for each good answer, `refused` for a bad key, `changed` after an action, and
 * `decided` when a review's decision is made, stored or refused.
 */
export const events = new EventTarget();

/** Listens for an event. It calls the latest render's listener, even before any effect has run. */
export function useEvent(target, name, listener) {
  const latest = useRef();
  latest.current = listener;
  useLayoutEffect(() => {
    const call = (event) => latest.current(event);
    target.addEventListener(name, call);
    return () => target.removeEventListener(name, call);
  }, [target, name]);
}

/** A path whose values are escaped: path`jobs/${id}`. */
export const path = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));

/** Builds a query string. Empty values are left out, and a list repeats its name. */
export function query(values) {
  const pairs = Object.entries(values).flatMap(([name, given]) => [given].flat().map((value) => [name, value]));
  const text = new URLSearchParams(pairs.filter(([, value]) => value)).toString();
  return text && `?${text}`;
}

export async function get(url, init = {}) {
  const isUpload = init.body instanceof FormData;
  const headers = { ...(!isUpload && { "Content-Type": "application/json" }), ...init.headers };
  if (key.get()) headers.Authorization = `Bearer ${key.get()}`;
  let response, body;
  try {
    response = await fetch(url, { signal: isUpload ? null : AbortSignal.timeout(PATIENCE_MS), ...init, headers });
    body = response.status === 204 ? null : JSON.parse(await response.text(), keepLongIntegers);
  } catch {
    throw new Error(`The server does not answer${response ? ` (HTTP ${response.status})` : ""}`);
  }
  if (response.ok) {
    events.dispatchEvent(new Event("answered"));
    return body;
  }
  const error = new Error(body.error?.message ?? `HTTP ${response.status}`);
  error.status = response.status;
  if (error.status === 401) events.dispatchEvent(new CustomEvent("refused", { detail: error }));
  throw error;
}

export const isOutage = ({ status = 503 }) => status >= 500;

export async function post(url, body, headers) {
  const answer = await get(url, { method: "POST", body, headers });
  events.dispatchEvent(new Event("changed"));
  return answer;
}

/** Sends a file, or a `Blob` of text, as a form. */
export function postFile(url, file) {
  const body = new FormData();
  body.append("file", file);
  return get(url, { method: "POST", body });
}

/** Keeps long integers exact in JSON. A rounded 64-bit seed would make another clip. */
function keepLongIntegers(_, value, context) {
  const rounded = Number.isInteger(value) && !Number.isSafeInteger(value);
  return rounded && context ? JSON.rawJSON(context.source) : value;
}

/**
 * Polls a URL while the tab is visible. Returns its `data`, when that was `askedAt`, and any `error`.
 * Only a 404 clears the data. A slow answer is asked for less often, to spare the server.
 */
export function usePolled(url, seconds = 2) {
  const [state, setState] = useState({});
  const [round, setRound] = useState(0);
  const again = () => setRound((round) => round + 1);
  useEvent(events, "changed", again);
  useEvent(document, "visibilitychange", again);
  useEffect(() => {
    if (!url) return;
    let wanted = true;
    let timer;
    async function read() {
      const askedAt = performance.now();
      const outcome = await get(url).then(
        (data) => ({ data, askedAt, error: null }),
        (error) => (error.status === 404 ? { error, data: null } : { error }),
      );
      if (!wanted) return;
      setState((before) => ({ ...(before.url === url && before), ...outcome, url }));
      const rest = Math.min(REST_FACTOR * (performance.now() - askedAt), LONGEST_REST_MS);
      const wait = outcome.error ? Math.min(seconds * 1000, LONGEST_REST_MS) : Math.max(seconds * 1000, rest);
      if (!document.hidden) timer = setTimeout(read, wait);
    }
    read();
    return () => {
      wanted = false;
      clearTimeout(timer);
    };
  }, [url, round, seconds]);
  return url && state.url === url ? state : {};
}
