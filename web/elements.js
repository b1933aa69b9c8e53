// The pieces of a panel. Text only ever becomes text nodes, so a concept's name cannot be markup.

const SVG = "http://www.w3.org/2000/svg";

function filled(made, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.filter(Boolean));
  return made;
}

export const element = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const shape = (tag, attributes, ...children) => filled(document.createElementNS(SVG, tag), attributes, children);

export const track = (share) => element("div", { class: "cce-track" }, element("div", { style: `width:${share * 100}%` }));

export function bars(rows) {
  const cells = rows.flatMap((row) => [element("span", {}, row.label), track(row.value), element("span", {}, row.note)]);
  return element("div", { class: "cce-bars" }, ...cells);
}

export function pictureRow({ title, outcome, note, pictures }) {
  const heading = title && element("div", {}, `${title}: `, element("b", { "data-outcome": outcome }, outcome));
  const words = element("div", {}, heading, note && element("small", {}, note));
  return element("div", { class: "cce-row" }, words, pictures && element("img", { src: pictures, alt: note }));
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
