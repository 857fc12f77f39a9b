"use strict";(self.rspackChunktraining_workbench=self.rspackChunktraining_workbench||[]).push([[266],{646(r,t,e){var o=e(601),n=e.n(o),a=e(314),i=(e.n(a))()(n());i.push([r.id,`/* Every colour is one of Lab's. The prefix differs from the widgets', whose styles may be on the same page. */
.twb-sidebar {
  display: flex;
  flex-direction: column;
  min-width: var(--jp-sidebar-min-width);
  background: var(--jp-layout-color1);
  color: var(--jp-ui-font-color1);
  font-size: var(--jp-ui-font-size1);
  font-variant-numeric: tabular-nums;
  line-height: 1.45;
}
.twb-sidebar :where(h2, h3, h4, p, ul) {
  margin: 0;
  padding: 0;
  font-size: inherit;
}
.twb-sidebar :focus-visible {
  outline: 2px solid var(--jp-brand-color1);
  outline-offset: 1px;
}
.twb-sidebar h3 {
  display: flex;
  justify-content: space-between;
  padding: 12px 12px 6px;
  color: var(--jp-ui-font-color2);
  font-size: 11px;
  letter-spacing: 0.06em;
  text-transform: uppercase;
}
.twb-top,
.twb-spread {
  display: flex;
  align-items: center;
  justify-content: space-between;
  gap: 8px;
}
.twb-top {
  padding: 8px 12px;
  border-bottom: 1px solid var(--jp-border-color2);
}
.twb-body {
  overflow-y: auto;
}
.twb-stale {
  opacity: 0.5;
}
.twb-muted {
  color: var(--jp-ui-font-color2);
  font-size: 12px;
  font-weight: normal;
}
.twb-count {
  font-weight: normal;
  letter-spacing: 0;
  text-transform: none;
}
.twb-quiet {
  margin: 0;
  padding: 24px 16px;
  color: var(--jp-ui-font-color2);
  text-align: center;
}
.twb-quiet strong {
  display: block;
  margin-bottom: 4px;
  color: var(--jp-ui-font-color1);
}
.twb-error {
  display: grid;
  justify-items: start;
  gap: 8px;
  margin: 12px;
  padding: 8px 10px;
  border: 1px solid color-mix(in srgb, var(--jp-error-color1) 35%, var(--jp-layout-color1));
  border-radius: 6px;
  background: color-mix(in srgb, var(--jp-error-color1) 9%, var(--jp-layout-color1));
  overflow-wrap: anywhere;
}

.twb-button {
  flex: none;
  min-height: 24px;
  padding: 2px 10px;
  border: 1px solid var(--jp-border-color1);
  border-radius: 5px;
  background: var(--jp-layout-color1);
  color: inherit;
  font: inherit;
  font-size: 12px;
  font-weight: 600;
  cursor: pointer;
}
.twb-primary {
  border-color: transparent;
  background: var(--jp-accept-color-normal, var(--jp-brand-color1));
  color: white;
}
.twb-primary:hover {
  filter: brightness(1.1);
}
/* Positioned, so that it lies above the name's overlay. */
.twb-danger {
  position: relative;
}
.twb-danger:hover {
  border-color: var(--jp-error-color1);
  color: var(--jp-error-color1);
}

.twb-sidebar :is(progress, meter) {
  appearance: none;
  display: block;
  width: 100%;
  height: 6px;
  overflow: hidden;
  border: 0;
  border-radius: 3px;
  background: color-mix(in srgb, var(--jp-ui-font-color1) 14%, transparent);
}
.twb-sidebar ::-webkit-progress-bar {
  background: none;
}
.twb-sidebar ::-webkit-meter-bar {
  height: 6px;
  border: 0;
  background: none;
}
.twb-sidebar ::-webkit-progress-value {
  background: var(--twb-tone);
}
.twb-sidebar ::-moz-progress-bar {
  background: var(--twb-tone);
}
.twb-sidebar :indeterminate::-moz-progress-bar {
  background: none;
}
.twb-sidebar ::-webkit-meter-optimum-value {
  background: var(--jp-brand-color1);
}
.twb-sidebar ::-moz-meter-bar {
  background: var(--jp-brand-color1);
}

.twb-machine {
  padding-bottom: 12px;
  border-bottom: 1px solid var(--jp-border-color2);
}
.twb-machine > p {
  padding: 0 12px;
}
.twb-gpu {
  display: grid;
  grid-template-columns: auto 1fr 8.8em;
  align-items: center;
  gap: 2px 8px;
  padding: 8px 12px 0;
  font-size: 12px;
}
.twb-gpu h4 {
  grid-column: 1 / -1;
}
.twb-gpu meter + span {
  text-align: right;
  white-space: nowrap;
}

.twb-run {
  --twb-tone: var(--jp-ui-font-color2);
  position: relative;
  display: grid;
  grid-template-columns: minmax(0, 1fr);
  gap: 4px;
  padding: 8px 12px;
  border-bottom: 1px solid var(--jp-border-color2);
}
.twb-run:hover {
  background: color-mix(in srgb, var(--jp-ui-font-color1) 5%, transparent);
}
.twb-run[data-status="running"] {
  --twb-tone: var(--jp-brand-color1);
}
.twb-run[data-status="stopping"] {
  --twb-tone: var(--jp-warn-color1);
}
.twb-run[data-status="finished"] {
  --twb-tone: var(--jp-success-color1);
}
.twb-run[data-status="failed"] {
  --twb-tone: var(--jp-error-color1);
}
.twb-name {
  padding: 0;
  border: 0;
  background: none;
  color: inherit;
  font: inherit;
  font-weight: 600;
  text-align: left;
  overflow-wrap: anywhere;
  cursor: pointer;
}
/* An overlay, so that a click anywhere in the row opens the monitor. */
.twb-name::after {
  position: absolute;
  inset: 0;
  content: "";
}
.twb-status {
  flex: none;
  padding: 0 8px;
  border-radius: 10px;
  background: color-mix(in srgb, var(--twb-tone) 16%, var(--jp-layout-color1));
  color: color-mix(in srgb, var(--twb-tone) 70%, var(--jp-ui-font-color1));
  font-size: 11px;
  font-weight: 600;
}
.twb-home {
  margin-top: -4px;
  overflow-wrap: anywhere;
}
.twb-facts {
  min-width: 0;
}
.twb-steps {
  display: flex;
  flex-wrap: wrap;
  column-gap: 10px;
}
.twb-steps span:first-child::first-letter {
  text-transform: uppercase;
}
.twb-detail {
  display: -webkit-box;
  overflow: hidden;
  overflow-wrap: anywhere;
  -webkit-box-orient: vertical;
  -webkit-line-clamp: 3;
}

.twb-monitor {
  padding: 16px;
  overflow: auto;
  outline: none;
  background: var(--jp-layout-color0);
  color: var(--jp-ui-font-color1);
  font-size: var(--jp-ui-font-size1);
}
.twb-monitor > p {
  margin: 0 0 12px;
}
.twb-monitor > p:empty {
  margin: 0;
}
`,""]),e.d(t,{},{A:i})},314(r){r.exports=function(r){var t=[];return t.toString=function(){return this.map(function(t){var e="",o=void 0!==t[5];return t[4]&&(e+="@supports (".concat(t[4],") {")),t[2]&&(e+="@media ".concat(t[2]," {")),o&&(e+="@layer".concat(t[5].length>0?" ".concat(t[5]):""," {")),e+=r(t),o&&(e+="}"),t[2]&&(e+="}"),t[4]&&(e+="}"),e}).join("")},t.i=function(r,e,o,n,a){"string"==typeof r&&(r=[[null,r,void 0]]);var i={};if(o)for(var p=0;p<this.length;p++){var s=this[p][0];null!=s&&(i[s]=!0)}for(var c=0;c<r.length;c++){var l=[].concat(r[c]);o&&i[l[0]]||(void 0!==a&&(void 0===l[5]||(l[1]="@layer".concat(l[5].length>0?" ".concat(l[5]):""," {").concat(l[1],"}")),l[5]=a),e&&(l[2]&&(l[1]="@media ".concat(l[2]," {").concat(l[1],"}")),l[2]=e),n&&(l[4]?(l[1]="@supports (".concat(l[4],") {").concat(l[1],"}"),l[4]=n):l[4]="".concat(n)),t.push(l))}},t}},601(r){r.exports=function(r){return r[1]}},665(r,t,e){e.r(t);var o=e(72),n=e.n(o),a=e(825),i=e.n(a),p=e(659),s=e.n(p),c=e(56),l=e.n(c),d=e(540),u=e.n(d),b=e(113),f=e.n(b),w=e(646),m={};m.styleTagTransform=f(),m.setAttributes=l(),m.insert=s().bind(null,"head"),m.domAPI=i(),m.insertStyleElement=u(),n()(w.A,m);let v=w.A&&w.A.locals?w.A.locals:void 0;e.d(t,{},{default:v})},72(r){var t=[];function e(r){for(var e=-1,o=0;o<t.length;o++)if(t[o].identifier===r){e=o;break}return e}function o(r,o){for(var n={},a=[],i=0;i<r.length;i++){var p=r[i],s=o.base?p[0]+o.base:p[0],c=n[s]||0,l="".concat(s," ").concat(c);n[s]=c+1;var d=e(l),u={css:p[1],media:p[2],sourceMap:p[3],supports:p[4],layer:p[5]};if(-1!==d)t[d].references++,t[d].updater(u);else{var b=function(r,t){var e=t.domAPI(t);return e.update(r),function(t){t?(t.css!==r.css||t.media!==r.media||t.sourceMap!==r.sourceMap||t.supports!==r.supports||t.layer!==r.layer)&&e.update(r=t):e.remove()}}(u,o);o.byIndex=i,t.splice(i,0,{identifier:l,updater:b,references:1})}a.push(l)}return a}r.exports=function(r,n){var a=o(r=r||[],n=n||{});return function(r){r=r||[];for(var i=0;i<a.length;i++){var p=e(a[i]);t[p].references--}for(var s=o(r,n),c=0;c<a.length;c++){var l=e(a[c]);0===t[l].references&&(t[l].updater(),t.splice(l,1))}a=s}}},659(r){var t={};r.exports=function(r,e){var o=function(r){if(void 0===t[r]){var e=document.querySelector(r);if(window.HTMLIFrameElement&&e instanceof window.HTMLIFrameElement)try{e=e.contentDocument.head}catch(r){e=null}t[r]=e}return t[r]}(r);if(!o)throw Error("Couldn't find a style target. This probably means that the value for the 'insert' parameter is invalid.");o.appendChild(e)}},540(r){r.exports=function(r){var t=document.createElement("style");return r.setAttributes(t,r.attributes),r.insert(t,r.options),t}},56(r,t,e){r.exports=function(r){var t=e.nc;t&&r.setAttribute("nonce",t)}},825(r){r.exports=function(r){if("u"<typeof document)return{update:function(){},remove:function(){}};var t=r.insertStyleElement(r);return{update:function(e){var o,n,a;o="",e.supports&&(o+="@supports (".concat(e.supports,") {")),e.media&&(o+="@media ".concat(e.media," {")),(n=void 0!==e.layer)&&(o+="@layer".concat(e.layer.length>0?" ".concat(e.layer):""," {")),o+=e.css,n&&(o+="}"),e.media&&(o+="}"),e.supports&&(o+="}"),(a=e.sourceMap)&&"u">typeof btoa&&(o+="\n/*# sourceMappingURL=data:application/json;base64,".concat(btoa(unescape(encodeURIComponent(JSON.stringify(a))))," */")),r.styleTagTransform(o,t,r.options)},remove:function(){var r;null===(r=t).parentNode||r.parentNode.removeChild(r)}}}},113(r){r.exports=function(r,t){if(t.styleSheet)t.styleSheet.cssText=r;else{for(;t.firstChild;)t.removeChild(t.firstChild);t.appendChild(document.createTextNode(r))}}}}]);