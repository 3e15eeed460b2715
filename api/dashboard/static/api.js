// Calls to the API, with the key that this tab holds. Paths are relative, for a proxy's prefix.
import { useEffect, useState } from "./html.js";

const PATIENCE_MS = 20_000;

export const key = {
  get: () => sessionStorage.getItem("reelq-key"),
  set: (value) => sessionStorage.setItem("reelq-key", value),
  forget: () => sessionStorage.removeItem("reelq-key"),
};

/** Announces `refused` when the key is not valid, and `changed` after an action. */
export const events = new EventTarget();

export function useEvent(target, name, listener) {
  useEffect(() => {
    target.addEventListener(name, listener);
    return () => target.removeEventListener(name, listener);
  });
}

/** A path whose values are escaped: path`jobs/${id}`. */
export const path = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));

/** Empty values are left out, and a list repeats its name. */
export function query(values) {
  const pairs = Object.entries(values).flatMap(([name, each]) => [each].flat().map((value) => [name, value]));
  const text = new URLSearchParams(pairs.filter(([, value]) => value)).toString();
  return text && `?${text}`;
}

export async function get(url, init = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key.get()) headers.Authorization = `Bearer ${key.get()}`;
  let response, body;
  try {
    response = await fetch(url, { ...init, headers, signal: AbortSignal.timeout(PATIENCE_MS) });
    body = response.status === 204 ? null : JSON.parse(await response.text(), keepLongIntegers);
  } catch {
    throw new Error(`The server does not answer${response ? ` (HTTP ${response.status})` : ""}`);
  }
  if (response.ok) return body;
  const error = new Error(body.error?.message ?? `HTTP ${response.status}`);
  error.status = response.status;
  if (error.status === 401) events.dispatchEvent(new CustomEvent("refused", { detail: error }));
  throw error;
}

export async function post(url, body) {
  const answer = await get(url, { method: "POST", body: JSON.stringify(body) });
  events.dispatchEvent(new Event("changed"));
  return answer;
}

/** A 64-bit seed would otherwise be shown rounded, and make another clip. */
function keepLongIntegers(_, value, context) {
  const rounded = Number.isInteger(value) && !Number.isSafeInteger(value);
  return rounded && context ? JSON.rawJSON(context.source) : value;
}

/** `{data, error}` of a URL, read again and again while the tab shows. Data outlasts an error. */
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
      const outcome = await get(url).then(
        (data) => ({ data, error: null }),
        (error) => ({ error }),
      );
      if (!wanted) return;
      setState((before) => ({ ...(before.url === url && before), ...outcome, url }));
      if (!document.hidden) timer = setTimeout(read, seconds * 1000);
    }
    read();
    return () => {
      wanted = false;
      clearTimeout(timer);
    };
  }, [url, round, seconds]);
  return state.url === url ? state : {};
}
