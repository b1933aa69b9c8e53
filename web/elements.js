// The pieces of a panel. Text only ever becomes text nodes, so a concept's name cannot be markup.

const SVG = "http://www.w3.org/2000/svg";

function filled(made, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.filter(Boolean));
  return made;
}

export const element = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const shape = (tag, attributes, ...children) => filled(document.createElementNS(SVG, tag), attributes, children);

export function track({ value, low, high }) {
  const span = (kind, from, to) => element("div", { class: kind, style: `left:${from * 100}%;width:${(to - from) * 100}%` });
  return element("div", { class: "cce-track" }, span("cce-fill", 0, value), high && span("cce-interval", low, high));
}

export function bars(rows) {
  const cells = rows.flatMap((row) => [element("span", {}, row.label), track(row), element("span", {}, row.note)]);
  return element("div", { class: "cce-bars" }, ...cells);
}

// `points` are [updates, loss]; the axis runs to `total` updates.
export function curve(points, total) {
  const losses = points.map(([, loss]) => loss);
  const [low, high] = [Math.min(...losses), Math.max(...losses)];
  const placed = points.map(([step, loss]) => `${(100 * step) / total},${92 - (84 * (loss - low)) / (high - low || 1)}`);
  const line = shape("polyline", { points: [placed[0], ...placed].join(" ") });
  const plot = shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": "Loss" }, line);
  const [step, loss] = points.at(-1);
  return element("figure", { class: "cce-curve" }, plot, element("figcaption", {}, `Loss ${loss.toPrecision(3)} at update ${step}`));
}
