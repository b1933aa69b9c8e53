// What a node shows below its inputs.
import { api } from "../../scripts/api.js";
import { bars, curve, element, track } from "./elements.js";

const MARGIN = 22; // around the host's DOM widgets

class Panel {
  constructor(node) {
    this.node = node;
    this.height = 0;
    this.box = element("div", { class: "cce-summary" });
    const height = () => this.height + MARGIN;
    const options = { serialize: false, getMinHeight: height, getMaxHeight: height };
    node.addDOMWidget("cce_summary", "div", element("div", { class: "cce-panel" }, this.box), options).serialize = false;
    new ResizeObserver(() => this.fit()).observe(this.box);
  }

  fit() {
    this.height = this.box.offsetHeight || this.height; // it has none while it is off the screen
    const needed = this.node.computeSize()[1];
    if (needed > this.node.size[1]) this.node.setSize([this.node.size[0], needed]);
    this.node.setDirtyCanvas(true, true);
  }

  showProgress({ phase, done, total, loss, share, left, finding }) {
    if (!this.isRunning) this.training = null;
    this.isRunning = true;
    if (loss !== null) this.addLoss(phase, done, total, loss);
    const { training } = this;
    const isAside = training?.phase.startsWith("Attempt") && phase === "Validating";
    const status = [`${Math.floor(100 * share)}%`, left && `${left} left`].filter(Boolean).join(", ");
    this.box.replaceChildren(
      element("div", { class: "cce-status" }, element("b", {}, isAside ? `${training.phase} (validating)` : phase), element("span", {}, status)),
      track({ value: share }),
      finding ? element("div", { class: "cce-text" }, finding) : "",
      training ? curve(training.points, training.total) : "",
    );
  }

  addLoss(phase, done, total, loss) {
    if (this.training?.phase !== phase || done < this.training.points.at(-1)[0]) this.training = { phase, total, points: [] };
    if (loss !== this.training.points.at(-1)?.[1]) this.training.points.push([done, loss]);
  }

  showResult(result) {
    this.isRunning = false;
    this.hasVerdict = Boolean(result.verdict);
    const parts = [
      result.verdict && element("div", { class: "cce-verdict", "data-verdict": result.verdict }, `Verdict: ${result.verdict}`),
      element("div", { class: result.failed ? "cce-failure" : "cce-text" }, result.text),
      result.bars?.length && bars(result.bars),
      result.curve?.length && curve(result.curve, result.curve.at(-1)[0]),
      result.picture && element("img", { src: api.apiURL(`/view?${new URLSearchParams(result.picture)}`), alt: "Original, erased and inverted pictures" }),
      result.report && element("a", { href: api.apiURL(`/cce/reports/${encodeURIComponent(result.report)}`), target: "_blank", rel: "noopener" }, "Open the full report"),
    ];
    this.box.replaceChildren(...parts.filter(Boolean));
  }
}

const panels = new WeakMap();

export const hasVerdict = node => panels.get(node)?.hasVerdict;

export function panelOf(node) {
  if (!panels.has(node)) panels.set(node, new Panel(node));
  return panels.get(node);
}
