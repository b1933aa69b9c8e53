// What each panel shows. It belongs to one run of one node in one workflow's tab, with the inputs that it had then.
import { api } from "../../scripts/api.js";
import { inputsReader, isOurs, openTab, refreshMenus, rootGraph, withUpstream } from "./graph.js";

const REFUSED = "Not run: ComfyUI refused the workflow.";
const runs = new Map(); // by the host's id for each: { tab, workflow, prompt, ids, errors }
let answered; // a run's first events can arrive before the answer that gives its id

export let shown = [];
export const uploads = new Set(); // those under way: { run, id }

// A run from before a reload of the page has no tab, and goes by its workflow's id alone.
const isIn = (run, tab, workflowId) => run.workflow.id === workflowId && (!run.tab || !tab || run.tab === tab);
const isFor = (entry, run, id) => entry.id === id && isIn(entry.run, run.tab, run.workflow.id);
const entryFor = (run, id) => shown.find((entry) => isFor(entry, run, id));
export const isOpen = (run) => isIn(run, openTab(), rootGraph().id);

export function show(run, id, view) {
  const inputsIn = inputsReader(run.prompt, id);
  const inputs = inputsIn(run.workflow);
  const entry = { run, id, view, isOutOfDate: (workflow) => inputsIn(workflow) !== inputs };
  shown = [...shown.filter((other) => !isFor(other, run, id)), entry];
}

function newRun(tab, workflow, prompt, targets) {
  const isOutput = (id) => LiteGraph.registered_node_types[prompt[id].class_type]?.nodeData?.output_node;
  const needed = withUpstream(prompt, targets?.length ? targets : Object.keys(prompt).filter(isOutput));
  return { tab, workflow, prompt, ids: needed.filter((id) => isOurs(prompt[id]?.class_type)), errors: {} };
}

function showNoResult(run, id, text) {
  const errors = run.errors[id]?.errors.map(({ message, details }) => `${message}: ${details}`);
  show(run, id, errors ? { text: errors.join("\n"), failed: true } : { text });
}

async function queue(run, send) {
  try {
    if ([...uploads].some((upload) => run.ids.some((id) => isFor(upload, run, id)))) {
      throw new Error("Pictures are still being uploaded. Run the workflow when they have arrived.");
    }
    const answer = await send();
    runs.set(answer.prompt_id, Object.assign(run, { errors: answer.node_errors ?? {} }));
    return answer;
  } catch (error) {
    run.errors = error.response?.node_errors ?? {};
    for (const id of run.ids) showNoResult(run, id, error.response ? REFUSED : `Not run: ${error.message}`);
    throw error;
  }
}

async function findQueuedRuns() {
  const { queue_running, queue_pending } = await (await api.fetchApi("/queue")).json();
  for (const [, id, prompt, extra, targets] of [...queue_running, ...queue_pending]) {
    const workflow = extra.extra_pnginfo?.workflow;
    if (workflow && !runs.has(id)) runs.set(id, newRun(null, workflow, prompt, targets));
  }
}

function start(run, { nodes: cached }) {
  for (const id of run.ids) {
    const earlier = entryFor(run, id);
    const stillHolds = cached.includes(id) && earlier?.view.isResult && !earlier.isOutOfDate(run.workflow);
    if (!stillHolds) show(run, id, { text: "Waiting for its turn.", isPending: true });
  }
}

function advance(run, progress) {
  const { node, phase, done, total, loss } = progress;
  const earlier = entryFor(run, node);
  let training = earlier?.run === run ? earlier.view.training : undefined;
  if (loss !== null) {
    if (training?.phase !== phase || done < training.points.at(-1)[0]) training = { phase, total, points: [] };
    if (loss !== training.points.at(-1)?.[1]) training.points.push([done, loss]);
  }
  show(run, node, { progress, training, isPending: true });
}

function showResult(run, { node, display_node, output }) {
  const result = output?.cce?.at(-1);
  if (result) show(run, String(display_node ?? node), { ...result, isResult: true });
  if (result?.erasure) refreshMenus();
}

function end(run, { prompt_id }, text) {
  for (const entry of shown) if (entry.run === run && entry.view.isPending) showNoResult(run, entry.id, text);
  runs.delete(prompt_id);
}

function fail(run, detail) {
  show(run, String(detail.node_id), { text: detail.exception_message.trim(), failed: true });
  end(run, detail, "Not run: another node failed.");
}

function showLostConnection() {
  const text = "The connection to ComfyUI was lost. If it has restarted, run the workflow again.";
  for (const { run, id, view } of shown) if (view.isPending) show(run, id, { text, failed: true, isPending: true });
}

export function followRuns() {
  answered = findQueuedRuns().catch(console.warn);
  const send = api.queuePrompt; // no event tells what was sent from which tab, or that it was refused
  api.queuePrompt = function (number, { output, workflow }, options) {
    const run = newRun(openTab(), workflow, output, options?.partialExecutionTargets);
    if (!run.ids.length || !workflow?.nodes) return send.apply(this, arguments);
    const answer = queue(run, () => send.apply(this, arguments));
    answered = Promise.allSettled([answered, answer]).then(() => {});
    return answer;
  };
  const handlers = {
    execution_cached: start, // sent at the start of every run
    "cce.progress": advance,
    executed: showResult,
    execution_success: (run, detail) => end(run, detail, Object.keys(run.errors).length ? REFUSED : ""),
    execution_interrupted: (run, detail) => end(run, detail, "Cancelled."),
    execution_error: fail,
  };
  for (const [event, handle] of Object.entries(handlers)) {
    api.addEventListener(event, async ({ detail }) => {
      await answered;
      if (runs.has(detail.prompt_id)) handle(runs.get(detail.prompt_id), detail);
    });
  }
  api.addEventListener("reconnecting", showLostConnection);
}
