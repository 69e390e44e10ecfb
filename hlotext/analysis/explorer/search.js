// The search box: every word must occur in an instruction's name, op, shape, layer or line.

import { byId, counted, dim, fill, html, toggle } from "dom";

const MOST_MATCHES = 50;

function matches(step, query) {
  const words = query.toLowerCase().replaceAll("%", "").split(/\s+/).filter(Boolean), ranks = [[], [], []];
  for (const computation of words.length ? step.outermostFirst : []) {
    for (const row of computation.rows) {
      const { name, opcode, shape, place } = row;
      row.words ??= [name, opcode, shape, place.opName, place.frame?.[0]].join(" ").toLowerCase();
      if (!words.every(word => row.words.includes(word))) continue;
      ranks[row.words.startsWith(words[0] + " ") ? 0 : row.words.startsWith(words[0]) ? 1 : 2].push({ computation, row });
    }
  }
  return ranks.flat();
}

export function setUpSearch(currentStep, go) {
  const input = byId("search"), list = byId("matches");
  let found = [], current = 0;
  const choose = instruction => {
    input.blur();
    go(instruction);
  };
  function show() {
    list.hidden = !input.value.trim();
    fill(list,
      found.slice(0, MOST_MATCHES).map(({ computation, row }, n) => toggle(n === current, () => choose(found[n]),
        row.name, dim(`  ${row.opcode} ${row.shape} in ${computation.name}`))),
      html("p", {}, dim(` ${counted(found.length, "instruction")}`)));
    list.children[current]?.scrollIntoView({ block: "nearest" });
  }
  input.oninput = input.onfocus = () => {
    [found, current] = [matches(currentStep(), input.value), 0];
    show();
  };
  input.onblur = () => (list.hidden = true);
  list.onmousedown = event => event.preventDefault(); // Or the list would go before the click came.
  input.onkeydown = event => {
    const move = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (move) {
      current = Math.max(0, Math.min(current + move, found.length - 1, MOST_MATCHES - 1));
      event.preventDefault();
      show();
    }
    if (event.key === "Enter" && found.length) choose(found[current]);
    if (event.key === "Escape") input.blur();
    event.stopPropagation();
  };
}
