// Gives each CCE node a panel for its progress and its result.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element } from "./elements.js";
import { hasVerdict, panelOf } from "./panel.js";
import { foldSettings } from "./settings.js";
import { addUploader } from "./upload.js";

const running = new Set();
const current = new Set(); // the ids of the nodes whose results hold for this run

// A node inside subgraphs is named by the path to it, such as "4:12".
function nodeOf(id) {
  let node;
  for (const part of String(id).split(":")) node = (node ? node.subgraph : (app.rootGraph ?? app.graph))?.getNodeById(part);
  return node;
}

function showProgress({ detail }) {
  const node = nodeOf(detail.node);
  if (!node?.comfyClass?.startsWith("CCE")) return;
  running.add(panelOf(node));
  panelOf(node).showProgress(detail);
}

// A verdict or a bar left standing after a failure would pass for this run's.
function showEnd(text) {
  for (const panel of running) if (panel.isRunning) panel.showResult({ text });
  running.clear();
}

// An audit that the run never reached still shows the verdict of an earlier one, maybe on another model.
function showFailure(text) {
  for (const id of Object.keys(app.nodeOutputs)) {
    if (current.has(id) || !app.nodeOutputs[id]?.cce?.at(-1).verdict) continue;
    delete app.nodeOutputs[id];
    if (hasVerdict(nodeOf(id))) panelOf(nodeOf(id)).showResult({ text });
  }
  showEnd(text);
}

app.registerExtension({
  name: "cce.panels",
  setup() {
    document.head.append(element("link", { rel: "stylesheet", href: new URL("cce.css", import.meta.url) }));
    api.addEventListener("cce.progress", showProgress);
    api.addEventListener("execution_start", () => current.clear());
    api.addEventListener("execution_cached", ({ detail }) => detail.nodes.forEach(id => current.add(String(id))));
    api.addEventListener("executed", ({ detail }) => current.add(String(detail.display_node ?? detail.node)));
    api.addEventListener("execution_success", () => showEnd(""));
    api.addEventListener("execution_interrupted", () => showFailure("Cancelled."));
    api.addEventListener("execution_error", ({ detail }) => {
      const node = nodeOf(detail.node_id);
      if (node?.comfyClass?.startsWith("CCE")) panelOf(node).showResult({ text: detail.exception_message, failed: true });
      showFailure("Stopped.");
    });
  },
  beforeRegisterNodeDef(nodeType, definition) {
    if (!definition.name.startsWith("CCE")) return;
    const onExecuted = nodeType.prototype.onExecuted;
    nodeType.prototype.onExecuted = function (output) {
      onExecuted?.apply(this, arguments);
      if (output?.cce) panelOf(this).showResult(output.cce.at(-1));
    };
  },
  // The host keeps each open workflow's results, and hands them back when its tab returns.
  onNodeOutputsUpdated(outputs) {
    for (const [id, output] of Object.entries(outputs)) if (output?.cce && nodeOf(id)) panelOf(nodeOf(id)).showResult(output.cce.at(-1));
  },
  nodeCreated(node) {
    if (node.comfyClass?.startsWith("CCE")) foldSettings(node);
    if (node.comfyClass === "CCELoadImages") addUploader(node);
  },
});
