// Gives each CCE node a panel for its progress and its result.
import { app } from "../../scripts/app.js";
import { element } from "./elements.js";
import { isOurs, nodesById, openWorkflow } from "./graph.js";
import { drawPanel } from "./panel.js";
import { followRuns, isOpen, shown } from "./runs.js";
import { foldSettings, skipRefusedValues } from "./settings.js";
import { addUploader } from "./upload.js";

// The host has no one event for every edit and every change of tab, so the panels are checked on a timer.
const REDRAW_MILLISECONDS = 200;

function drawPanels() {
  const entries = shown.filter((entry) => isOpen(entry.run));
  const workflow = entries.length && openWorkflow();
  const drawn = new Map(); // the instances of a subgraph share its nodes
  for (const [id, node] of nodesById()) {
    if (isOurs(node.comfyClass)) drawn.set(node, entries.find((entry) => entry.id === id) ?? drawn.get(node));
  }
  for (const [node, entry] of drawn) drawPanel(node, entry?.view, entry?.isOutOfDate(workflow));
}

app.registerExtension({
  name: "cce.panels",
  setup() {
    document.head.append(element("link", { rel: "stylesheet", href: new URL("cce.css", import.meta.url) }));
    followRuns();
    setInterval(drawPanels, REDRAW_MILLISECONDS);
  },
  nodeCreated(node) {
    if (!isOurs(node.comfyClass)) return;
    foldSettings(node);
    skipRefusedValues(node);
    if (node.comfyClass === "CCELoadImages") addUploader(node);
  },
});
