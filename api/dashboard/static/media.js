// An image or a video behind a signed link.
import { html, useEffect, useMemo, useState } from "./html.js";

const LONGEST_WAIT_MS = 30_000;

/** The attributes of a video that shows its first frame. Without the fragment, Safari draws none. */
export const STILL = { fragment: "#t=0.001", preload: "metadata", muted: true };

/**
 * Keeps a signed link until it fails, since each poll brings a new one, which would reload the clip.
 * A browser does not say whether the network or the format was at fault, so it always tries again.
 * If no poll brings new links, `renew` asks for one.
 */
export function Media({ url, isImage, renew, fragment = "", ...attributes }) {
  const [{ failures, failed }, setState] = useState({ failures: 0 });
  const held = useMemo(() => url, [failed]);
  useEffect(() => {
    const wait = Math.min(250 * 2 ** failures, LONGEST_WAIT_MS);
    const timer = failed && setTimeout(() => setState({ failures }), wait);
    return () => clearTimeout(timer);
  }, [failed]);
  function fail() {
    setState({ failures: failures + 1, failed: true });
    renew?.();
  }
  if (failed) return html`<small>It did not load, or this browser cannot show it. Trying again…</small>`;
  if (isImage) return html`<img src=${held} alt="" onError=${fail} />`;
  return html`<video src=${held + fragment} loop playsinline onError=${fail} ...${attributes} />`;
}
