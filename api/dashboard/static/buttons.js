// Buttons that change something on the server.
import { events, isOutage, post, useEvent } from "./api.js";
import { html, useEffect, useState } from "./html.js";

const DOUBLE_CLICK_MS = 700;
const READING_MS = 3000;

// A press may put another button under the pointer, such as Retry for Cancel. So all buttons are
// disabled for a moment, and none takes the second click of a double click, however slow that is.
let disabledUntil = 0;
const ignoreSecondClick = (event) => event.detail > 1 && event.preventDefault();

/** Returns `run()`, which does `work`, its `error`, and the attributes of its `button`. */
export function useAction(work) {
  const [state, setState] = useState({});
  const rest = disabledUntil - performance.now();
  useEffect(() => {
    const timer = rest > 0 && setTimeout(() => setState((same) => ({ ...same })), rest);
    return () => clearTimeout(timer);
  });
  useEvent(events, "answered", () => performance.now() > state.outdatedAt && setState({}));
  async function run() {
    disabledUntil = performance.now() + DOUBLE_CLICK_MS;
    setState({ busy: true });
    try {
      await work();
      setState({});
    } catch (error) {
      setState({ error, outdatedAt: isOutage(error) ? performance.now() + READING_MS : Infinity });
    }
  }
  return { run, error: state.error, button: { disabled: state.busy || rest > 0, onClickCapture: ignoreSecondClick } };
}

/** A button that posts to `url`, after asking `question` if there is one. */
export function Action({ url, question, then = () => {}, children }) {
  const { run, error, button } = useAction(() => post(url).then(then));
  const press = (event) => !event.defaultPrevented && (!question || confirm(question)) && run();
  return html`
    ${error && html`<small class="refusal" role="alert">${error.message}</small>`}
    <button ...${button} onClick=${press}>${children}</button>
  `;
}
