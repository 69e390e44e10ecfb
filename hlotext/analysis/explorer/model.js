// The page's data, as steps.py packs it: each step is a module after one pass.

export const data = JSON.parse(document.getElementById("data").textContent);

const places = data.places.map(([opName, layer, frames, own]) => ({
  opName, layer, frames: frames.map(n => data.frames[n]), frame: data.frames[own],
}));
const rows = data.rows.map(([name, opcode, shape, text, operands, callees, place, line, flops, bytes]) =>
  ({ name, opcode, shape, text, operands, callees, place: places[place], line, flops, bytes }));

const ENTERING = new Set(["fusion", "while", "conditional", "call", "async-start"]);
export const isEntering = row => ENTERING.has(row.opcode);

class Computation {
  constructor([name, root, numbers]) {
    this.name = name;
    this.rows = numbers.map(n => rows[n]);
    this.named = new Map(this.rows.map(row => [row.name, row]));
    this.root = this.named.get(root);
    this.users = new Map(this.rows.map(row => [row, []]));
    for (const row of this.rows) for (const x of this.operands(row)) this.users.get(x).push(row);
  }

  operands(row) {
    return [...new Set(row.operands)].map(name => this.named.get(name));
  }

  line(row) {
    return `  ${row === this.root ? "ROOT " : ""}${row.text}`;
  }

  get text() {
    return [`${this.name} {`, ...this.rows.map(row => this.line(row)), "}"].join("\n");
  }
}

const computations = [];

class Step {
  constructor(number) {
    Object.assign(this, data.steps[number], { number });
    const all = this.computations.map(n => (computations[n] ??= new Computation(data.computations[n])));
    this.computations = new Map(all.map(c => [c.name, c]));
    this.entry = this.computations.get(this.entry);
    this.callers = new Map();
    const reached = new Set([this.entry]);
    for (const computation of reached) {
      for (const row of computation.rows) {
        for (const callee of this.callees(row)) {
          if (!reached.has(callee)) this.callers.set(callee, { computation, row });
          reached.add(callee);
        }
      }
    }
    this.outermostFirst = [...reached];
  }

  callees(row) {
    return row.callees.map(name => this.computations.get(name));
  }

  get previous() {
    return data.steps[this.number - 1]?.section === this.section ? stepAt(this.number - 1) : null;
  }

  // An instruction is a {computation, row}. This one is in the given computation if it can be.
  find(name, computationName) {
    const computation = [this.computations.get(computationName), ...this.outermostFirst]
      .find(c => c?.named.has(name));
    return computation && { computation, row: computation.named.get(name) };
  }

  // The instruction, or the outermost fusion around it.
  kernelAround(instruction) {
    const caller = this.callers.get(instruction.computation);
    const outer = caller && this.kernelAround(caller);
    return outer?.row.opcode === "fusion" ? outer : instruction;
  }

  // A loop or a branch, or a call or a fusion with one in it.
  isLoop(row) {
    if (!isEntering(row)) return false;
    if (row.opcode === "while" || row.opcode === "conditional") return true;
    const [callee] = this.callees(row);
    return (callee.hasLoop ??= callee.rows.some(x => this.isLoop(x)));
  }

  // The instructions of a fusion, through any fusions and loops in it.
  inside(row) {
    const reached = new Set(row.opcode === "fusion" ? this.callees(row) : []);
    for (const { rows } of reached) for (const x of rows.filter(isEntering)) this.callees(x).forEach(c => reached.add(c));
    return [...reached].flatMap(computation => computation.rows);
  }

  // The kernels that hold what passes made of an instruction. All of that has its line of text.
  kernelsFrom({ line, opcode }) {
    if (!line || /^(parameter|constant|tuple|get-tuple-element)$/.test(opcode)) return [];
    const found = this.outermostFirst.flatMap(computation =>
      computation.rows.filter(row => row.line === line).map(row => this.kernelAround({ computation, row })));
    return [...new Map(found.map(x => [x.row, x])).values()].filter(x => x.row.opcode !== "get-tuple-element");
  }

  // What the compiler made of a kernel: its code, its time, and why it stands alone.
  facts(instruction) {
    const isKernel = this.hasKernels && this.kernelAround(instruction) === instruction;
    return (isKernel && kernels.get(instruction.row.name)) || {};
  }
}

const steps = [];
const kernels = new Map(data.kernels);
export const compiled = () => data.steps.at(-1).hasKernels && stepAt(data.steps.length - 1);
export const stepAt = number => (steps[number] ??= new Step(number));
