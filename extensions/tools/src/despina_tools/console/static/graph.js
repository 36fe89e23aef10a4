// An ensemble as its graph, left to right, with the time that each step takes.

import { link, number, svg } from "./dom.js";

const STEP = { width: 214, height: 84 };
const END = { width: 104, height: 34 };
const [GAP, ROW] = [72, 108];

const TOTAL_WIDTH = 76;
const ruler = document.createElement("canvas").getContext("2d");

function measure(text, font) {
  ruler.font = font;
  return Math.ceil(ruler.measureText(text).width);
}

// A box is as wide as its name needs, beside the time in a step.
const wanted = (place) => Math.max(place.width, place.passing ? 0 : 28 +
  (place.step ? measure(place.name, "600 14px system-ui, sans-serif") + TOTAL_WIDTH : measure(place.name, "13px system-ui, sans-serif")));

function layOut(config) {
  const inputs = config.input.map(({ name }) => ({ ...END, name, takes: [], gives: [name] }));
  const steps = config.ensemble_scheduling.step.map((step) => ({
    ...STEP,
    name: step.model_name,
    version: step.model_version > 0 ? String(step.model_version) : "",
    takes: Object.values(step.input_map),
    gives: Object.values(step.output_map),
    step: true,
  }));
  const outputs = config.output.map(({ name }) => ({ ...END, name, takes: [name], gives: [] }));
  const nodes = [...inputs, ...steps, ...outputs];
  const sources = (node) => nodes.filter((other) => other.gives.some((tensor) => node.takes.includes(tensor)));
  const column = (node) => (node.column ??= Math.max(node.step ? 0 : -1, ...sources(node).map(column)) + 1);
  const last = Math.max(...steps.map(column)) + 1;
  inputs.forEach(column);
  for (const node of outputs) node.column = last;

  // An edge that skips columns gets a place of its own in each, so that it passes between the boxes.
  const places = [...nodes];
  const edges = nodes.flatMap((to) => sources(to).map((from) => {
    const between = Array.from({ length: to.column - from.column - 1 }, (_, index) => ({
      ...STEP, column: from.column + 1 + index, passing: true,
    }));
    places.push(...between);
    return { path: [from, ...between, to], tensors: from.gives.filter((tensor) => to.takes.includes(tensor)) };
  }));
  const columns = Array.from({ length: last + 1 }, (_, index) => places.filter((place) => place.column === index));
  const room = (place) => (place.passing ? 24 : place.step ? ROW : 52);
  const tall = (members) => members.reduce((sum, place) => sum + room(place), 0);
  const height = Math.max(...columns.map(tall));
  let x = 2;
  for (const members of columns.filter((each) => each.length)) {
    const width = Math.max(...members.map(wanted));
    let y = (height - tall(members)) / 2;
    for (const place of members) {
      Object.assign(place, { x, width, y: y + room(place) / 2 });
      y += room(place);
    }
    x += width + GAP;
  }
  return { nodes, edges, width: x - GAP + 2, height };
}

function edge({ path, tensors }) {
  const curves = path.slice(1).map((to, index) => {
    const [from, middle] = [path[index], to.x - GAP / 2];
    return `C${middle},${from.y} ${middle},${to.y} ${to.x - 6},${to.y}${to.passing ? `H${to.x + to.width}` : ""}`;
  });
  const [first, end] = [path[0], path.at(-1)];
  return svg("g", { class: "edge" },
    svg("title", {}, tensors.join(", ")),
    svg("path", { d: `M${first.x + first.width},${first.y}${curves.join("")}` }),
    svg("path", { class: "arrow", d: `M${end.x},${end.y}l-8,-4v8z` }));
}

function box(node) {
  const frame = { width: node.width, height: node.height, rx: node.step ? 10 : node.height / 2 };
  const place = { transform: `translate(${node.x} ${node.y - node.height / 2})` };
  const title = svg("title", {}, node.name);
  if (!node.step) {
    const label = svg("text", { x: node.width / 2, y: 21, "text-anchor": "middle" }, node.name);
    return svg("g", { class: "end", ...place }, title, svg("rect", frame), label);
  }
  const bar = { x: 14, y: 44, height: 8 };
  node.parts = {
    total: svg("text", { class: "total", x: node.width - 14, y: 28, "text-anchor": "end" }),
    queue: svg("rect", { class: "queue", ...bar, width: 0 }),
    compute: svg("rect", { class: "compute", ...bar, width: 0 }),
    detail: svg("text", { class: "detail", x: 14, y: 71 }),
  };
  return svg("a", { class: "step", href: link(node.name, node.version), ...place }, title, svg("rect", frame),
    svg("text", { class: "name", x: 14, y: 28 }, node.name),
    svg("rect", { class: "track", ...bar, width: node.width - 28 }), Object.values(node.parts));
}

export function graph(config) {
  const { nodes, edges, width, height } = layOut(config);
  const element = svg("svg", { class: "graph", viewBox: `0 0 ${width} ${height}`, role: "group", "aria-label": "The steps" },
    edges.map(edge), nodes.map(box));
  Object.assign(element.style, { maxWidth: `${width}px`, minWidth: `${width * 0.72}px` });

  function update(state) {
    const steps = nodes.filter((node) => node.step).map((node) => [node, state.typical(node.name, node.version)]);
    const longest = Math.max(...steps.map(([, times]) => times.queue + times.compute || 0));
    for (const [{ parts, width: wide }, { queue, compute }] of steps) {
      const length = (time) => ((wide - 28) * time) / longest || 0;
      const ran = Number.isFinite(compute);
      parts.total.textContent = ran ? `${number(queue + compute)} ms` : "";
      parts.detail.textContent = ran ? `queue ${number(queue)} · compute ${number(compute)}` : "no request yet";
      parts.queue.setAttribute("width", length(queue));
      parts.compute.setAttribute("x", 14 + length(queue));
      parts.compute.setAttribute("width", length(compute));
    }
  }
  return { element, update };
}
