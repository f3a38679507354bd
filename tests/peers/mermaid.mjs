// Has Mermaid parse and draw each file named, and prints the lines of its nodes' and edges' labels.
import { readFileSync } from "node:fs";
import { JSDOM } from "jsdom";

const { window } = new JSDOM("");
Object.assign(globalThis, { window, document: window.document, CSSStyleSheet: window.CSSStyleSheet });
// Nothing is laid out here, so every text gets one size.
window.SVGElement.prototype.getBBox = () => ({ x: 0, y: 0, width: 90, height: 30 });
window.SVGElement.prototype.getComputedTextLength = () => 90;
const { default: mermaid } = await import("mermaid");

for (const file of process.argv.slice(2)) {
  const text = readFileSync(file, "utf8");
  await mermaid.parse(text);
  const drawn = new JSDOM((await mermaid.render("drawn", text)).svg).window.document;
  const lines = (label) => [...(label.children.length ? label.children : [label])].map((line) => line.textContent);
  const labels = (selector) => [...drawn.querySelectorAll(selector)].map(lines);
  console.log(JSON.stringify({ nodes: labels(".node text"), edges: labels(".edgeLabel text") }));
}
