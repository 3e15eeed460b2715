// The webhooks of a job or a batch, each with all of its tries.
import { path, query, usePolled } from "./api.js";
import { Action } from "./buttons.js";
import { masked, moment } from "./format.js";
import { html } from "./html.js";
import { Badge, Card, Missing, Table } from "./parts.js";

/** Lists the deliveries. `since` leaves out those of a deleted batch that had the same name. */
export function Deliveries({ of, since = 0 }) {
  const { data, error } = usePolled(`webhooks/deliveries${query(of)}`);
  if (error) return html`<${Missing} what="webhooks" error=${error} />`;
  const deliveries = (data?.data ?? []).filter((delivery) => new Date(delivery.created_at) >= new Date(since));
  const attempt = ({ started_at, error, status_code }) =>
    html`<span class="wraps"><time>${moment(started_at)}</time> ${error ?? `HTTP ${status_code}`}</span>`;
  const columns = {
    Event: (delivery) => html`<code>${delivery.type}</code> <${Badge} status=${delivery.status} />`,
    To: (delivery) => html`<span class="wraps">${masked(delivery.url)}</span>`,
    Tries: (delivery) => delivery.attempts.map(attempt),
    "Next try": (delivery) => moment(delivery.next_attempt_at),
    "": (delivery) => html`<${Action} url=${path`webhooks/deliveries/${delivery.id}/replay`}>Send again<//>`,
  };
  return (
    deliveries.length > 0 &&
    html`<${Card} title="Webhooks" flush><${Table} columns=${columns} rows=${deliveries} figures=${3} /><//>`
  );
}
