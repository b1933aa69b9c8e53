// Brings pictures and their captions into a new folder of the host's input folder, by a button or by dropping them.
// They gather in the host's temporary folder, so an upload that is cut short leaves nothing in the menu.
import { api } from "../../scripts/api.js";
import { element } from "./elements.js";
import { nodesById, openTab, openWorkflow, refreshMenus } from "./graph.js";
import { isOpen, show, uploads } from "./runs.js";

const ACCEPTED = "image/*,.txt,.caption";
const isWanted = (file) => file?.type.startsWith("image/") || /\.(txt|caption)$/i.test(file?.name);
const menuOf = (node) => node.widgets.find((widget) => widget.name === "folder");
const now = () => ({ tab: openTab(), workflow: openWorkflow(), prompt: {} });

async function post(route, body) {
  const answer = await api.fetchApi(route, { method: "POST", body }).catch(() => {
    throw new Error("The connection to ComfyUI was lost.");
  });
  if (!answer.ok) throw new Error((await answer.text()) || `ComfyUI answered: ${answer.statusText}.`);
  return answer.json();
}

async function entriesIn(folder) {
  const reader = folder.createReader();
  const entries = [];
  for (;;) {
    const batch = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (!batch.length) return entries;
    entries.push(...batch);
  }
}

// A subfolder gives null: the loader does not look into those either.
async function filesIn(folder) {
  const read = (entry) => (entry.isFile ? new Promise((resolve, reject) => entry.file(resolve, reject)) : null);
  return Promise.all((await entriesIn(folder)).map(read));
}

async function send(given, name, selected, showProgress) {
  const visible = given.filter((file) => !file?.name.startsWith("."));
  const files = visible.filter(isWanted);
  if (!files.length) throw new Error("There are no pictures or captions in it. Subfolders are not searched.");
  if (new Set(files.map((file) => file.name)).size < files.length) throw new Error("Two of the files have the same name.");
  const staged = `cce-upload-${crypto.getRandomValues(new Uint32Array(2)).join("-")}`;
  for (const [done, file] of files.entries()) {
    showProgress(done / files.length);
    const body = new FormData();
    for (const field of Object.entries({ image: file, type: "temp", subfolder: staged })) body.append(...field);
    await post("/upload/image", body);
  }
  const result = await post("/cce/uploads", JSON.stringify({ staged, name, selected }));
  const others = visible.length - files.length;
  return { ...result, text: result.text + (others ? ` Other files and subfolders left out: ${others}.` : "") };
}

async function select(run, id, folder) {
  await refreshMenus().catch(console.warn); // the folder is there even if this fails
  while (!isOpen(run)) await new Promise((resolve) => setTimeout(resolve, 200));
  const node = nodesById().get(id); // the host makes its nodes anew when their tab returns
  if (node) menuOf(node).value = folder;
  const tracker = openTab().changeTracker; // it keeps the workflow for a reload, but sees only clicks and keys
  (tracker.captureCanvasState ?? tracker.checkState).call(tracker);
}

async function upload(node, files, name) {
  const [id] = [...nodesById()].find(([, each]) => each === node);
  const run = now();
  const underWay = { run, id };
  uploads.add(underWay);
  try {
    const showProgress = (share) => show(run, id, { progress: { phase: "Uploading", share } });
    const result = await send(await files, name, menuOf(node).value, showProgress);
    await select(run, id, result.folder);
    show(now(), id, result);
  } catch (error) {
    show(run, id, { text: `Nothing was uploaded. ${error.message}`, failed: true });
  } finally {
    uploads.delete(underWay);
  }
}

export function addUploader(node) {
  const choose = () => {
    const picker = element("input", { type: "file", multiple: "", accept: ACCEPTED });
    picker.onchange = () => picker.files.length && upload(node, [...picker.files], "");
    picker.click();
  };
  node.addWidget("button", "Upload pictures", null, choose, { serialize: false }).serialize = false;
  node.onDragOver = (event) => [...(event.dataTransfer?.items ?? [])].some((item) => item.kind === "file");
  node.onDragDrop = (event) => {
    const items = [...event.dataTransfer.items].filter((item) => item.kind === "file");
    const entries = items.map((item) => item.webkitGetAsEntry());
    const files = items.map((item, index) => (entries[index]?.isDirectory ? filesIn(entries[index]) : item.getAsFile()));
    upload(node, Promise.all(files).then((found) => found.flat()), entries.find((entry) => entry?.isDirectory)?.name ?? "");
    return true;
  };
}
