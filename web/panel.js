// What a node shows below its inputs.
import { api } from "../../scripts/api.js";
import { bars, curve, element, pictureRow, track } from "./elements.js";

const MARGIN = 22; // around the host's DOM widgets
const OUT_OF_DATE = "Out of date: the inputs have changed since this run.";
const panels = new WeakMap();

const paragraph = (text, kind = "cce-text") => text && element("div", { class: kind }, text);

function progressParts({ progress: { phase, share, left, finding }, training }) {
  const isAside = training?.phase.startsWith("Attempt") && phase === "Validating";
  const status = [`${Math.floor(100 * share)}%`, left && `${left} left`].filter(Boolean).join(", ");
  return [
    element("div", { class: "cce-status" }, element("b", {}, isAside ? `${training.phase} (validating)` : phase), element("span", {}, status)),
    track(share),
    paragraph(finding),
    training && curve(training.points, training.total),
  ];
}

function resultParts(result) {
  return [
    result.answer && element("div", { class: "cce-answer", "data-verdict": result.verdict }, result.answer),
    paragraph(result.subject, "cce-subject"),
    paragraph(result.text, result.failed ? "cce-failure" : "cce-text"),
    result.bars?.length && bars(result.bars),
    result.curve?.length && curve(result.curve, result.curve.at(-1)[0]),
    result.pictures && element("img", { src: result.pictures, alt: "The first pictures" }),
    result.rows && element("div", {}, ...result.rows.map(pictureRow)),
    paragraph(result.advice, "cce-advice"),
    result.report && element("a", { href: api.apiURL(`/cce/reports/${encodeURIComponent(result.report)}`), target: "_blank", rel: "noopener" }, "Open the full report"),
  ];
}

function addPanel(node) {
  const box = element("div", { class: "cce-summary" });
  const frame = element("div", { class: "cce-panel" }, box);
  let height = 0;
  let grown = 0; // what the panel has added to the node's own height, and gives back when it shrinks
  const room = () => height + MARGIN;
  node.addDOMWidget("cce_summary", "div", frame, { serialize: false, hideOnZoom: false, getMinHeight: room, getMaxHeight: room }).serialize = false;
  new ResizeObserver(() => {
    if (box.offsetWidth) height = box.offsetHeight; // it has no size while it is off the screen
    if (LiteGraph.vueNodesMode) return; // the host's newer renderer sizes its nodes by itself
    const own = node.size[1] - grown;
    grown = Math.max(0, node.computeSize()[1] - own);
    node.setSize([node.size[0], own + grown]);
    node.setDirtyCanvas(true, true);
  }).observe(box);
  // The host looks for drops on its canvas only, which the panel covers.
  frame.ondragover = (event) => void (node.onDragOver?.(event) && event.preventDefault());
  frame.ondrop = (event) => void (node.onDragDrop?.(event) && event.preventDefault());
  panels.set(node, { box });
}

export function drawPanel(node, view, isOutOfDate = false) {
  if (view && !panels.has(node)) addPanel(node);
  const panel = panels.get(node);
  if (!panel || (panel.view === view && panel.isOutOfDate === isOutOfDate)) return;
  Object.assign(panel, { view, isOutOfDate });
  const parts = (view?.progress ? progressParts(view) : resultParts(view ?? {})).filter(Boolean);
  if (isOutOfDate && parts.length) parts.unshift(paragraph(OUT_OF_DATE, "cce-stale"));
  panel.box.replaceChildren(...parts);
}
