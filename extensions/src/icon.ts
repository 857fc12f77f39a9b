import { LabIcon } from "@jupyterlab/ui-components";

const lossCurve = (axes: string, curve: string) => `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24">
  <g fill="none" stroke-width="2" stroke-linecap="round" stroke-linejoin="round">
    <path class="jp-icon3" stroke="${axes}" d="M3 3v18h18"/>
    <path class="jp-icon3" stroke="${curve}" d="M7.5 4c1 8 4 12 13 12.5"/>
  </g>
</svg>`;

/** JupyterLab's theme sets its colour, through its class. */
export const icon = new LabIcon({ name: "training-workbench:loss", svgstr: lossCurve("#616161", "#616161") });

/** A launcher card in the Notebook category takes only an image, so these colours suit both themes. */
export const cardIconUrl = `data:image/svg+xml,${encodeURIComponent(lossCurve("#8a8a8a", "#2196f3"))}`;
