// A data file that is dropped on the form, from the user's computer or from JupyterLab's file browser.
import { h, redraw } from "./dom.js";
import { pageConfig } from "./server.js";

const PIECE_BYTES = 2 ** 21; // Jupyter refuses a message of more than 10 MiB.
const LAB_FILES = "application/x-jupyter-icontents";

export function fileDropping(kernel, zone) {
  const status = h("div.upload", { role: "status" });
  const say = (text) => redraw(status, text, String);
  let uploading = false;

  async function upload([file, ...others]) {
    if (!file || uploading) return;
    if (others.length) return say("Drop one file at a time, or browse to the folder that holds them.");
    uploading = true;
    try {
      let [offset, succeeded] = [0, true];
      do {
        say(`Copying ${file.name} to the notebook's folder: ${Math.floor((100 * offset) / (file.size || 1))}%`);
        const piece = await file.slice(offset, offset + PIECE_BYTES).arrayBuffer();
        succeeded = await kernel.send("upload", { name: file.name, size: file.size, offset }, [piece]);
        offset += PIECE_BYTES;
      } while (succeeded && offset < file.size);
      say("");
    } catch {
      say(`The browser cannot read ${file.name}. If it is a folder, upload it in the file browser, and browse to it here.`);
    }
    uploading = false;
  }

  function takeFromLab([path, ...others]) {
    if (others.length) return say("Drop one file at a time, or the folder that holds them.");
    say("");
    kernel.send("pick_file", { path: `${pageConfig().serverRoot}/${path}` });
  }

  const kinds = [
    ["", (event) => event.dataTransfer.types.includes("Files"), (event) => upload(event.dataTransfer.files)],
    ["lm-", (event) => event.mimeData.hasData(LAB_FILES), (event) => takeFromLab(event.mimeData.getData(LAB_FILES))],
  ];
  for (const [prefix, hasFile, take] of kinds) {
    for (const phase of ["dragenter", "dragover", "dragleave", "drop"]) {
      zone.addEventListener(prefix + phase, (event) => {
        if (!hasFile(event)) return;
        event.preventDefault();
        event.stopPropagation();
        zone.toggleAttribute("data-dropping", phase === "dragenter" || phase === "dragover");
        if (prefix) event.dropAction = event.proposedAction;
        if (phase === "drop") take(event);
      });
    }
  }
  const chooser = h("input", { type: "file", hidden: true, "aria-label": "File to upload", onchange: () => (upload([...chooser.files]), (chooser.value = "")) });
  kernel.watch(["form"], () => uploading || say(""));
  return { elements: [chooser, status], choose: () => chooser.click() };
}
