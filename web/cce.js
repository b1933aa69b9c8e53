// Shows each CCE node's summary on the node itself.
import { app } from "../../scripts/app.js";

const LINE_HEIGHT = 16;
const CHARACTER_WIDTH = 6.4;

function summaryBox(node) {
  const existing = node.widgets?.find((widget) => widget.name === "cce_summary");
  if (existing) return existing.element;
  const box = document.createElement("div");
  box.className = "cce-summary";
  box.style.cssText = `font: 12px/${LINE_HEIGHT}px sans-serif; color: var(--input-text); white-space: pre-wrap;
    overflow: auto; overflow-wrap: anywhere;`;
  const linesOf = (line) => Math.ceil((line.length * CHARACTER_WIDTH) / (node.size[0] - 30));
  const height = () => 24 + LINE_HEIGHT * box.textContent.split("\n").reduce((sum, line) => sum + linesOf(line), 0);
  const widget = node.addDOMWidget("cce_summary", "div", box, { serialize: false, getMinHeight: height });
  widget.serialize = false;
  return box;
}

app.registerExtension({
  name: "cce.summary",
  beforeRegisterNodeDef(nodeType, definition) {
    if (!definition.name.startsWith("CCE")) return;
    const onExecuted = nodeType.prototype.onExecuted;
    nodeType.prototype.onExecuted = function (output) {
      onExecuted?.apply(this, arguments);
      if (!output?.text) return;
      summaryBox(this).textContent = output.text.join("\n");
      this.setSize([this.size[0], Math.max(this.size[1], this.computeSize()[1])]);
    };
  },
});
