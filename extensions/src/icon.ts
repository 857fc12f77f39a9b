import { LabIcon } from "@jupyterlab/ui-components";

// A falling loss. The classes take their colours from Lab's theme.
function lossCurve(name: string, curveClass: string): LabIcon {
  return new LabIcon({
    name: `training-workbench:${name}`,
    svgstr: `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">
      <g fill="none" stroke-width="2" stroke-linecap="round" stroke-linejoin="round">
        <path class="jp-icon3" stroke="#616161" d="M3 3v18h18"/>
        <path class="${curveClass}" stroke="#616161" d="M7.5 4c1 8 4 12 13 12.5"/>
      </g>
    </svg>`,
  });
}

export const plainIcon = lossCurve("plain", "jp-icon3");
export const brandIcon = lossCurve("brand", "jp-icon-brand1");
