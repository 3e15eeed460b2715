// What is wrong with the service or still unsent. It stays at the top of every page.
import { caller, usePolled } from "./api.js";
import { plural } from "./format.js";
import { html, useLayoutEffect } from "./html.js";
import { link } from "./navigation.js";
import { Notice, useSize, withCode } from "./parts.js";
import { Unsent } from "./review/decisions.js";

export function Notices() {
  const { unserved = [], lost = [] } = usePolled("dashboard/notices", 3).data ?? {};
  const [element, { height }] = useSize();
  // Errors and a clip that is scrolled to must stay clear of the notices.
  useLayoutEffect(() => document.documentElement.style.setProperty("--notices", `${height}px`), [height]);
  const workers = caller.admin && html`<a href=${link("workers")}>See the workers</a>`;
  return html`
    <div class="notices" ref=${element}>
      <${Unsent} />
      ${unserved.map(({ message }) => html`<${Notice} kind="flagged unserved">${withCode(message)}. ${workers}<//>`)}
      ${lost.length > 0 && html`<${Notice} kind="lost">${plural(lost.length, "worker")} lost: ${lost.join(", ")}. ${workers}<//>`}
    </div>
  `;
}
