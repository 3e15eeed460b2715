// Buttons that change something on the server.
import { caller, events, isOutage, post, useEvent } from "./api.js";
import { html, useEffect, useLayoutEffect, useRef, useState } from "./html.js";
import { withCode } from "./parts.js";

const DOUBLE_CLICK_MS = 700;
const READING_MS = 3000;
const REFUSAL_MS = 10_000;

// A press may put another button under the pointer, such as Retry for Cancel. So all buttons are
// disabled for a moment, and none takes the second click of a double click, however slow that is.
let disabledUntil = 0;

/** An `onClickCapture` that swallows the second click of a double click. */
export function ignoreSecondClick(event) {
  if (event.detail < 2) return;
  event.preventDefault();
  event.stopPropagation();
}

/**
 * Returns `run()`, which does `work`, its `error`, and the attributes of its `button`. The error of
 * an outage goes when the server answers again, and a refusal once `subject` has changed.
 */
export function useAction(work, subject) {
  const [state, setState] = useState({});
  const rest = disabledUntil - performance.now();
  useEffect(() => {
    const timer = rest > 0 && setTimeout(() => setState((same) => ({ ...same })), rest);
    return () => clearTimeout(timer);
  });
  useEvent(events, "answered", () => performance.now() > state.outdatedAt && setState({}));
  const isDisabled = state.busy || rest > 0;
  async function run() {
    if (isDisabled) return;
    disabledUntil = performance.now() + DOUBLE_CLICK_MS;
    setState({ busy: true });
    try {
      await work();
      setState({});
    } catch (error) {
      // Without a subject, nothing says when a refusal's cause is gone, so it stays only to be read.
      const shownFor = isOutage(error) ? READING_MS : subject ? Infinity : REFUSAL_MS;
      setState({ error, subject, outdatedAt: performance.now() + shownFor });
    }
  }
  // A button that is really disabled would lose the focus.
  const button = { "aria-disabled": isDisabled, onClickCapture: ignoreSecondClick };
  return { run, button, error: state.subject === subject ? state.error : undefined };
}

/** A button that posts to `url`, after asking `question` if there is one. A read-only key gets none. */
export function Action({ url, question, then = () => {}, children }) {
  const { run, error, button } = useAction(() => post(url).then(then));
  const element = useRef();
  useLayoutEffect(() => () => passFocusUp(element.current), []);
  if (caller.read_only) return null;
  const press = () => !button["aria-disabled"] && (!question || confirm(question)) && run();
  return html`
    ${error && html`<small class="refusal" role="alert">${withCode(error.message)}</small>`}
    <button ref=${element} ...${button} onClick=${press}>${children}</button>
  `;
}

/** Gives the focus of a button that is about to go to its parent, so that Tab goes on from there. */
function passFocusUp(button) {
  if (button !== document.activeElement) return;
  button.parentElement.tabIndex = -1;
  button.parentElement.focus({ preventScroll: true });
}
