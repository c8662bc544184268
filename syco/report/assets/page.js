// The page as a whole: what is drawn when, the menu of models, the theme, and printing.

const topOf = (element) => element.getBoundingClientRect().top;
const shown = (selector) => [...document.querySelectorAll(selector)].filter((element) => !element.closest("[hidden]"));

// What the reader is looking at: the blocks or sections in the window, the most central first.
function inView(selector) {
  const boxes = shown(selector).map((element) => [element, element.getBoundingClientRect()]);
  const off = ({ top, bottom }) => Math.max(top - innerHeight / 2, innerHeight / 2 - bottom);
  return boxes.filter(([, box]) => scrollY && off(box) < innerHeight / 2).sort((a, b) => off(a[1]) - off(b[1])).map(([element]) => element);
}

// Only the chosen model is drawn, a block at a time and the nearest first, so the page stays responsive.
async function drawShown() {
  const waiting = () => shown("figure:has(.chart, .transcripts):not([data-drawn]), #browse:not([data-drawn])");
  for (let block; (block = waiting().sort((a, b) => Math.abs(topOf(a)) - Math.abs(topOf(b)))[0]);) {
    block.dataset.drawn = "";
    const [anchor] = [...inView(".block"), ...inView("section")];
    const before = anchor && topOf(anchor) + scrollY;
    const place = block.querySelector(".chart, .transcripts");
    try {
      await (!place ? browse(block, modelNames[modelMenu.value]) : place.matches(".chart") ? draw(block) : drawTranscripts(place));
    } catch (error) {
      (place ?? block).textContent = `This could not be drawn: ${error.message}`;
      console.error(error);
    }
    if (anchor && !anchor.closest("[hidden]")) scrollBy(0, topOf(anchor) + scrollY - before);
  }
  document.body.dataset.state = "ready";
}

let drawing = drawShown();

modelMenu.addEventListener("change", () => {
  document.body.dataset.state = "drawing";
  const blocks = inView(".block").map((block) => [block.dataset.name, topOf(block)]);
  const [section] = inView("section[id]");
  const sectionAt = section && Math.max(topOf(section), 60);
  for (const element of document.querySelectorAll("[data-model]")) element.hidden = element.dataset.model !== modelMenu.value;
  const twins = blocks.map(([name, top]) => [shown(".block").find((block) => block.dataset.name === name), top]);
  const [kept, top] = twins.find(([twin]) => twin) ?? [section, sectionAt];
  if (kept) scrollBy(0, topOf(kept) - top);
  // Drawn afresh, a figure takes up the choice in its menu, and the window's present width.
  drawing = drawing.then(() => {
    document.body.dataset.state = "drawing";
    for (const block of document.querySelectorAll("figure[data-model], #browse")) {
      drawings.get(block)?.finalize();
      drawings.delete(block);
      delete block.dataset.drawn;
    }
    return drawShown();
  });
});

document.addEventListener("click", ({ target }) => {
  if (target.matches("dialog")) return target.close();
  const [button, figure] = [target.closest("button"), target.closest("figure")];
  const { opens, saves, shows } = button?.dataset ?? {};
  if (opens) {
    const cells = [...button.closest("tr").cells].map((cell) => `${cell.dataset.label}: ${cell.textContent}`);
    openTrials(JSON.parse(opens), titleOf(figure), [...new Set([cells[0], cells[button.closest("td").cellIndex]])].join(" · "));
  }
  if (saves) save(figure, saves);
  if (shows) {
    const part = figure.querySelector(`.${shows}`);
    button.ariaExpanded = !(part.hidden = !part.hidden);
    if (shows === "values" && !part.hidden) tabulate(figure);
  }
});

const theme = document.getElementById("theme");
const system = matchMedia("(prefers-color-scheme: dark)");
const darken = (dark) => theme.ariaPressed = document.documentElement.classList.toggle("dark", dark);
darken(system.matches);
system.onchange = () => darken(system.matches);
theme.onclick = () => darken(theme.ariaPressed !== "true");

// Paper cannot be unfolded. Whole prompts repeat their conversations, so they stay as they are.
let unfolded = [];
addEventListener("beforeprint", () => {
  for (const details of shown("details.conversation")) details.fill();
  unfolded = shown("details:not([open], .numbers > details)");
  for (const details of unfolded) details.open = true;
});
addEventListener("afterprint", () => unfolded.forEach((details) => details.open = false));
