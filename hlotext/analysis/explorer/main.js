// The state of the page: a step, a view and a selection. The address holds it, as #step/view/name.

import { byId, dim, fill, html, toggle } from "dom";
import { Graph } from "graph";
import { setOpen } from "layout";
import { data, stepAt } from "model";
import { aboutGroup, aboutInstruction, aboutModule } from "panel";
import { setUpSearch } from "search";
import { changes, memory, missingFrom, profile, text } from "sheets";
import { boxOf, neighbourhood, wholeModule } from "tree";

const SHEETS = { changes, text, memory, ...(data.profile && { profile }) };
const VIEWS = ["graph", ...Object.keys(SHEETS)];
const ZOOM_STEP = 1.25;

const graph = new Graph(click);
let step, view, root, changed;
let instruction = null, box = null; // What is selected, and the box that shows it.
let showsNeighbours = false;

function chooseStep(number) {
  step = stepAt(number);
  instruction = instruction && step.find(instruction.row.name, instruction.computation.name);
  changed = new Set(step.previous ? step.outermostFirst.flatMap(c => missingFrom(step.previous, c)) : []);
  // A border on nearly every box would tell nothing.
  if (changed.size > step.size / 2 || step.hasKernels) changed.clear();
  drawSteps();
  chooseView(view);
}

function chooseView(name) {
  view = name;
  fill(byId("views"), VIEWS.map(other => toggle(other === view, () => chooseView(other), capitalised(other))));
  byId("graph").hidden = view !== "graph";
  byId("sheet").hidden = view === "graph";
  if (view !== "graph") fill(byId("sheet"), SHEETS[view](step, go, chooseStep)).scrollTop = 0;
  go(instruction);
  if (view === "graph" && !box) graph.open();
}

// Selects an instruction, and unfolds the graph as far as it takes to show it.
function go(target, inStep = step) {
  instruction = target ?? null;
  if (inStep !== step) return chooseStep(inStep.number);
  box = null;
  if (view === "graph") {
    showsNeighbours &&= Boolean(instruction);
    root = showsNeighbours ? neighbourhood(step, instruction) : (step.root ??= wholeModule(step));
    box = instruction && boxOf(root, instruction);
    for (const outer of box?.ancestors ?? []) setOpen(outer, true);
  }
  draw();
  if (showsNeighbours && view === "graph") graph.fit();
  else if (box) graph.centre(box);
}

function click(clicked) {
  graph.holding(clicked, () => {
    if (clicked.canOpen && (!clicked.isOpen || clicked === box)) setOpen(clicked, !clicked.isOpen);
    box = clicked;
    instruction = clicked.row ? { computation: clicked.computation, row: clicked.row } : null;
    draw();
  });
}

function draw() {
  const isChanged = x => changed.size && !x.isOpen && !x.shows && x.members.some(m => changed.has(m.row));
  if (view === "graph") graph.draw(root, box, isChanged);
  const about = instruction ? aboutInstruction(step, instruction, go) : box ? aboutGroup(box, go) : aboutModule(step, go);
  fill(byId("panel"), about);
  fill(byId("controls"),
    toggle(false, () => graph.zoom(1 / ZOOM_STEP), "−"), toggle(false, () => graph.zoom(ZOOM_STEP), "+"),
    toggle(false, () => graph.fit(), "Fit"), instruction && toggle(showsNeighbours, toggleNeighbours, "Neighbours"));
  const name = instruction ? `/${encodeURIComponent(instruction.row.name)}` : "";
  history.replaceState(null, "", `#${step.number}/${view}${name}`);
}

function drawSteps() {
  fill(byId("steps"), data.steps.map((other, n) => [
    other.section !== data.steps[n - 1]?.section && html("h3", {}, other.section),
    Object.assign(toggle(n === step.number, () => chooseStep(n), dim(String(other.size)), other.name), { title: other.name }),
  ]));
  byId("steps").querySelector("[aria-pressed=true]").scrollIntoView({ block: "nearest" });
}

function toggleNeighbours() {
  showsNeighbours = !showsNeighbours;
  go(instruction);
}

// Along an edge: to the nearest operand or user that is more than plumbing, if there is one.
function follow(isDown) {
  const { computation, row } = instruction ?? { computation: step.entry, row: step.entry.root };
  const next = !instruction ? [row] : isDown ? computation.users.get(row) : computation.operands(row);
  if (next.length) go({ computation, row: next.find(x => x.operands.length) ?? next[0] });
}

const capitalised = word => word[0].toUpperCase() + word.slice(1);
const stepBy = move => data.steps[step.number + move] && chooseStep(step.number + move);
const KEYS = {
  ArrowLeft: () => stepBy(-1), ArrowRight: () => stepBy(1),
  ArrowUp: () => follow(false), ArrowDown: () => follow(true),
  Enter: () => box && click(box),
  Escape: () => go(null),
  "/": () => byId("search").select(),
  n: toggleNeighbours,
  "+": () => graph.zoom(ZOOM_STEP), "=": () => graph.zoom(ZOOM_STEP), "-": () => graph.zoom(1 / ZOOM_STEP),
  0: () => graph.fit(),
};

document.onkeydown = event => {
  const isForControl = event.target.id === "moment" || (event.key === "Enter" && event.target !== document.body);
  const isScroll = view !== "graph" && /^Arrow(Up|Down)/.test(event.key);
  if (!Object.hasOwn(KEYS, event.key) || isForControl || isScroll || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  KEYS[event.key]();
};

function openAddress() {
  const [number, wantedView, name] = location.hash.slice(1).split("/");
  const wanted = number && data.steps[+number] ? +number : data.opening;
  view = VIEWS.includes(wantedView) ? wantedView : "graph";
  instruction = name && stepAt(wanted).find(name);
  chooseStep(wanted);
}

document.title = document.querySelector("h1").textContent = data.title;
setUpSearch(() => step, go);
window.onhashchange = openAddress;
openAddress();
