// Reading the host's graph. A `workflow` is a graph as it is saved, and a `prompt` is one as it is sent to be run.
import { app } from "../../scripts/app.js";

export const isOurs = (type) => Boolean(type?.startsWith("CCE"));
export const rootGraph = () => app.rootGraph ?? app.graph;
export const openTab = () => app.extensionManager.workflow.activeWorkflow;
export const openWorkflow = () => rootGraph().serialize();
export const refreshMenus = () => (app.reloadNodeDefs ? app.reloadNodeDefs() : app.refreshComboInNodes());

// A node inside subgraphs is named by the path to it, such as "4:12".
export function nodesById(graph = rootGraph(), path = "") {
  const inside = (node) => (node.subgraph ? nodesById(node.subgraph, `${path}${node.id}:`) : []);
  return new Map(graph.nodes.flatMap((node) => [[`${path}${node.id}`, node], ...inside(node)]));
}

function reached(ids, sourcesOf) {
  const found = new Set(ids);
  for (const id of found) for (const source of sourcesOf(id)) found.add(String(source));
  return [...found];
}

export function withUpstream(prompt, ids) {
  const links = (id) => Object.values(prompt[id]?.inputs ?? {}).filter(Array.isArray);
  return reached(ids, (id) => links(id).map(([source]) => source));
}

function stateOf(workflow, node) {
  const subgraph = workflow.definitions?.subgraphs?.find((each) => each.id === node.type);
  const inner = subgraph && [subgraph.links, subgraph.nodes.map((each) => stateOf(workflow, each))];
  return [node.type, node.mode, node.widgets_values, inner];
}

// Gives a function that writes down the values and wires that a node's result depends on, in any later workflow.
// The prompt knows of links that no wire shows, and the workflow of nodes that are bypassed or only hold a value.
export function inputsReader(prompt, id) {
  const outermost = withUpstream(prompt, [id]).map((path) => path.split(":")[0]);
  return (workflow) => {
    const linksTo = (id) => workflow.links.filter(([, , , target]) => String(target) === id);
    const wiresTo = (node) => (node.inputs ?? []).flatMap(({ name, link }) => {
      const [, source, output] = workflow.links.find(([each]) => each === link) ?? [];
      return source === undefined ? [] : [`${name} ${source} ${output}`];
    });
    const ids = reached(outermost, (id) => linksTo(id).map(([, source]) => source)).sort();
    const nodes = ids.map((id) => workflow.nodes.find((node) => String(node.id) === id));
    return JSON.stringify(nodes.map((node) => node && [stateOf(workflow, node), wiresTo(node).sort()]));
  };
}
