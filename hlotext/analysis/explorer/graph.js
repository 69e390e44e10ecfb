// Draws the boxes, and pans and zooms.

import { byId, fill, svg } from "dom";
import { arrange, kindOf, secondsOf } from "layout";
import { data } from "model";

const LEGIBLE = 0.65; // The least zoom at which a graph opens.
const ZOOM_RANGE = [0.02, 3];
const DRAG = 4; // Pixels. A shorter move is a click.
const COLOURS = [
  ["input", /^(parameter|constant|get-tuple-element)$/],
  ["product", /dot|convolution/],
  ["flow", /^(while|conditional|call|custom-call|async-|all-|collective-|reduce-scatter)/],
  ["fusion", /^fused /],
];

export class Graph {
  constructor(onClick) {
    this.onClick = onClick;
    this.canvas = byId("graph").querySelector("svg");
    this.view = { x: 0, y: 0, scale: 1 };
    this.canvas.onpointerdown = event => this.drag(event);
    this.canvas.addEventListener("wheel", event => this.wheel(event), { passive: false });
  }

  draw(root, selected, isChanged) {
    Object.assign(this, { root, selected, isChanged });
    arrange(root);
    this.hottest = Math.max(...root.children.map(secondsOf));
    fill(byId("scene"), this.inside(root));
  }

  inside(box) {
    const near = new Set(box.edges.filter(edge => edge.includes(this.selected)).flat());
    const edges = box.edges.map((edge, n) => {
      const kinds = ["edge", !box.routes[n] && "implied", edge.includes(this.selected) && "near"];
      return svg("path", { class: classes(kinds), d: curve(box.routes[n] ?? direct(...edge)) });
    });
    return [edges, box.children.map(child => this.node(child, near.has(child)))];
  }

  node(box, isNear) {
    const { x, y, width, height, label, isOpen, row } = box;
    const colour = row ? COLOURS.find(([, pattern]) => pattern.test(kindOf(box)))?.[0] ?? "plain" : "group";
    const isTimed = data.profile && box.step.hasKernels && !isOpen && (secondsOf(box) || !row);
    const kinds = [
      "node", data.profile && box.step.hasKernels && row ? "plain" : colour, isOpen && "open", isTimed && "timed",
      this.isChanged(box) && "changed", box === this.selected ? "selected" : isNear && "near",
    ];
    const node = svg("g", { class: classes(kinds), transform: `translate(${x} ${y})` },
      svg("rect", { width, height, rx: row ? 6 : 12 }),
      svg("text", { x: 12, y: 17 }, (box.canOpen ? (isOpen ? "▾ " : "▸ ") : "") + label[0]),
      isOpen ? this.inside(box) : svg("text", { x: 12, y: 33, class: "dim" }, label[1]),
      !isOpen && svg("title", {}, row?.text ?? box.title));
    // The root keeps small shares visible.
    if (isTimed) node.style.setProperty("--heat", `${100 * Math.sqrt(secondsOf(box) / this.hottest) || 0}%`);
    node.dataset.name = row?.name ?? box.title;
    node.onclick = event => {
      event.stopPropagation();
      if (!this.hasMoved) this.onClick(box);
    };
    return node;
  }

  // Runs `change`, and then moves the view so that the box's corner is where it was.
  holding(box, change) {
    const before = this.onScreen(box);
    change();
    const after = this.onScreen(box);
    this.move(before.x - after.x, before.y - after.y);
    this.bringIntoView(box);
  }

  onScreen(box) {
    const { x, y, scale } = this.view, chain = [...box.ancestors.slice(1), box];
    const sum = key => chain.reduce((total, outer) => total + outer[key], 0);
    return { x: x + scale * sum("x"), y: y + scale * sum("y"), width: scale * box.width, height: scale * box.height };
  }

  bringIntoView(box) {
    const at = this.onScreen(box), size = this.canvas.getBoundingClientRect(), margin = 24;
    const shift = (start, length, room) =>
      Math.max(margin - start, Math.min(0, room - margin - start - length));
    this.move(shift(at.x, at.width, size.width), shift(at.y, at.height, size.height));
  }

  centre(box) {
    this.view.scale = Math.max(this.view.scale, LEGIBLE);
    const at = this.onScreen(box), size = this.canvas.getBoundingClientRect();
    this.move((size.width - at.width) / 2 - at.x, (size.height - at.height) / 2 - at.y);
    this.bringIntoView(box);
  }

  fit(least = ZOOM_RANGE[0]) {
    const { width, height } = this.canvas.getBoundingClientRect(), { root } = this;
    const scale = Math.max(least, Math.min(1, width / root.width, (height - 40) / root.height));
    this.view = { x: (width - scale * root.width) / 2, y: Math.max(0, (height - 40 - scale * root.height) / 2), scale };
    this.move(0, 0);
  }

  // A graph that is too large to read as a whole opens at its top.
  open() {
    this.fit(LEGIBLE);
    this.bringIntoView(this.root.children.reduce((a, b) => (b.y < a.y ? b : a)));
  }

  move(dx, dy) {
    const { view } = this;
    view.x += dx;
    view.y += dy;
    byId("scene").setAttribute("transform", `translate(${view.x} ${view.y}) scale(${view.scale})`);
  }

  zoom(factor, event) {
    const size = this.canvas.getBoundingClientRect(), { view } = this;
    const [x, y] = event ? [event.clientX - size.x, event.clientY - size.y] : [size.width / 2, size.height / 2];
    factor = Math.min(Math.max(view.scale * factor, ZOOM_RANGE[0]), ZOOM_RANGE[1]) / view.scale;
    view.scale *= factor;
    this.move((x - view.x) * (1 - factor), (y - view.y) * (1 - factor));
  }

  // A pinch on a trackpad arrives as the wheel with Ctrl.
  wheel(event) {
    event.preventDefault();
    if (event.ctrlKey || event.metaKey) this.zoom(Math.exp(-Math.max(-25, Math.min(25, event.deltaY)) / 100), event);
    else this.move(-event.deltaX, -event.deltaY);
  }

  drag(start) {
    let last = start;
    this.hasMoved = false;
    window.onpointermove = event => {
      this.hasMoved ||= Math.hypot(event.x - start.x, event.y - start.y) > DRAG;
      if (!this.hasMoved) return;
      this.move(event.x - last.x, event.y - last.y);
      last = event;
    };
    window.onpointerup = window.onpointercancel = () => (window.onpointermove = null);
  }
}

const classes = kinds => kinds.filter(Boolean).join(" ");

function direct(from, to) {
  const [x0, y0, x1, y1] = [from.x + from.width / 2, from.y + from.height, to.x + to.width / 2, to.y];
  const bend = Math.min(160, (y1 - y0) / 4);
  return [[x0, y0], [x0 + bend, y0 + bend], [x1 + bend, y1 - bend], [x1, y1]];
}

// Rounds each corner, from the middle of one leg to the middle of the next.
function curve(points) {
  const corners = points.slice(1, -1).map(([x, y], n) => {
    const [nextX, nextY] = points[n + 2];
    return `Q${x} ${y} ${(x + nextX) / 2} ${(y + nextY) / 2}`;
  });
  return `M${points[0].join(" ")}${corners.join("")}L${points.at(-1).join(" ")}`;
}
