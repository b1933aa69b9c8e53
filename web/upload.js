// Brings pictures and their captions into a new folder of the host's input folder, by a button or by dropping them.
import { api } from "../../scripts/api.js";
import { element } from "./elements.js";
import { panelOf } from "./panel.js";

const ACCEPTED = "image/*,.txt,.caption";

async function send(file, subfolder) {
  const body = new FormData();
  body.append("image", file);
  body.append("subfolder", subfolder);
  const answer = await api.fetchApi("/upload/image", { method: "POST", body });
  if (!answer.ok) throw new Error(`ComfyUI did not take ${file.name}: ${answer.status} ${answer.statusText}`);
}

async function upload(node, files) {
  if (!files.length) return;
  const folder = `cce-${new Date().toISOString().replace(/[:.T]/g, "-").slice(0, -1)}`;
  try {
    for (const [done, file] of files.entries()) {
      panelOf(node).showProgress({ phase: "Uploading", done, total: files.length, loss: null });
      await send(file, folder);
    }
  } catch (error) {
    panelOf(node).showResult({ text: error.message, failed: true }); // a part of the files is never selected
    return;
  }
  const menu = node.widgets.find((widget) => widget.name === "folder");
  menu.options.values.push(folder);
  menu.value = folder;
  menu.callback?.(folder);
  panelOf(node).showResult({ text: `Uploaded ${files.length} file${files.length > 1 ? "s" : ""} to input/${folder}.` });
}

export function addUploader(node) {
  const choose = () => {
    const picker = element("input", { type: "file", multiple: "", accept: ACCEPTED });
    picker.onchange = () => upload(node, [...picker.files]);
    picker.click();
  };
  node.addWidget("button", "Upload pictures", null, choose, { serialize: false }).serialize = false;
  node.onDragOver = (event) => [...(event.dataTransfer?.items ?? [])].some((item) => item.kind === "file");
  node.onDragDrop = (event) => {
    upload(node, [...event.dataTransfer.files]);
    return true;
  };
}
