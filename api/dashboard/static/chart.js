// A figure over time: stacked bars, or lines.
import { useEvent } from "./api.js";
import { html, useState } from "./html.js";
import { Card, useSize } from "./parts.js";

const [HEIGHT, LEFT, TOP, BOTTOM] = [168, 54, 8, 22];
const CLOCK = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const TIMES = {
  minute: CLOCK,
  hour: CLOCK,
  day: { month: "short", day: "numeric", timeZone: "UTC" },
  month: { month: "short", year: "numeric", timeZone: "UTC" },
};

/**
 * Draws a chart. Each of `series` has a `label`, a `kind` that colours it, and a `value` of a point.
 * The axis has its ticks at multiples of `unit(highest value)`.
 */
export function Chart({ title, stats, series, show, lines, unit = () => 1 }) {
  const [frame, { width }] = useSize();
  const [hovered, setHovered] = useState(null);
  const points = stats.series;
  const values = points.map((point) => series.map((entry) => entry.value(point) ?? 0));
  const most = Math.max(...values.map((own) => (lines ? Math.max(...own) : sum(own))));
  const ticks = most
    ? roundTicks((0.99 * most) / unit(most)).map((tick) => tick * unit(most))
    : [0];
  const slot = (width - LEFT) / points.length;
  const x = (index) => LEFT + slot * (index + 0.5);
  const y = (value) => TOP + (HEIGHT - TOP - BOTTOM) * (1 - value / (ticks.at(-1) || 1));
  const time = (index) => new Date(points[index].start).toLocaleString([], TIMES[stats.step]);
  const every = Math.ceil(76 / slot);
  const labelled = (index) => index % every === every >> 1 && x(index) < width - 20;
  const hover = (event) => setHovered(Math.floor((event.offsetX - LEFT) / slot));
  // A touch ends as soon as it has tapped, so its tooltip stays until a tap elsewhere.
  const leave = (event) => event.pointerType === "mouse" && setHovered(null);
  useEvent(document, "pointerdown", (event) => (event.target === frame.current ? hover(event) : setHovered(null)));

  const shown = series.filter((_, n) => n === 0 || values.some((own) => own[n]));
  const legend = shown.map((entry) => html`<span class=${entry.kind}>${entry.label}</span>`);
  const plot = () => html`
    <svg width=${width} height=${HEIGHT} role="img" aria-label=${title}>
      ${
        values[hovered] &&
        html`<rect class="hover" x=${x(hovered - 0.5)} width=${slot} y=${TOP} height=${y(0) - TOP} />`
      }
      ${ticks.map(
        (tick) => html`
          <line x1=${LEFT} x2=${width} y1=${y(tick)} y2=${y(tick)} />
          <text x=${LEFT - 8} y=${y(tick) + 4} text-anchor="end">${tick ? show(tick) : 0}</text>
        `,
      )}
      ${points.map(
        (_, i) =>
          labelled(i) &&
          html`<text x=${x(i)} y=${HEIGHT - 4} text-anchor="middle">${time(i)}</text>`,
      )}
      ${(lines ? drawLines : drawBars)({ series, values, x, y, slot })}
    </svg>
  `;
  return html`
    <${Card} title=${title} aside=${series.length > 1 && html`<div class="legend">${legend}</div>`}>
      <div class="chart" ref=${frame} onPointerMove=${hover} onPointerLeave=${leave}>
        ${width > LEFT && plot()} ${!most && html`<p class="nothing">Nothing in this window</p>`}
        ${
          most > 0 &&
          values[hovered] &&
          html`
          <div class="tip ${x(hovered) > width / 2 ? "left" : ""}" style=${{ "--x": `${x(hovered)}px`, "--width": `${width}px` }}>
            <strong>${time(hovered)}</strong>
            ${shown.map(
              (entry) =>
                html`<span class=${entry.kind}>${entry.label}<b>${show(entry.value(points[hovered]))}</b></span>`,
            )}
          </div>
        `
        }
      </div>
    <//>
  `;
}

function drawBars({ series, values, x, y, slot }) {
  const width = Math.min(slot * 0.72, 32);
  return values.map((own, index) =>
    own.map((value, n) => {
      const top = y(sum(own.slice(0, n + 1)));
      const box = { x: x(index) - width / 2, y: top, width, height: y(0) - y(value) };
      return value > 0 && html`<rect class=${series[n].kind} rx="1.5" ...${box} />`;
    }),
  );
}

/** Draws each series as a line, with gaps where it has no value. `h0` makes a lone value a dot. */
function drawLines({ series, values, x, y }) {
  return series.map((line, n) => {
    const parts = values.map((own, i) =>
      own[n] ? `${values[i - 1]?.[n] ? "L" : "M"}${x(i)} ${y(own[n])}h0` : "",
    );
    const dots = parts.join("").replaceAll("L", "M");
    return html`<path class=${line.kind} d=${parts.join("")} /><path class="dots ${line.kind}" d=${dots} />`;
  });
}

/** Returns ticks from 0 to at least `most`, in at most four steps of 1, 2 or 5 times a power of ten. */
function roundTicks(most) {
  const power = 10 ** Math.floor(Math.log10(most / 4));
  const step = Math.max(1, power * [1, 2, 5, 10].find((factor) => factor * power * 4 >= most));
  return Array.from({ length: Math.ceil(most / step) + 1 }, (_, index) => index * step);
}

const sum = (values) => values.reduce((total, value) => total + value, 0);
