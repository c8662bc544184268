"use strict";

// Data is stored by column, which is several times smaller than Vega's rows.
function unpack(spec) {
  for (const [name, { length, columns }] of Object.entries(spec.datasets ?? {})) {
    const fields = Object.keys(columns);
    spec.datasets[name] = Array.from({ length }, (_, row) =>
      Object.fromEntries(fields.map((field) => [field, columns[field][row]])));
  }
  return spec;
}

async function draw(chart) {
  const spec = unpack(JSON.parse(chart.nextElementSibling.textContent));
  const marks = Math.max(0, ...Object.values(spec.datasets ?? {}).map((rows) => rows.length));
  // Vega's legends and titles do not wrap, and long labels would leave a phone no room for the data.
  if (chart.clientWidth < 600) {
    spec.config ??= {};
    const columns = spec.layer?.some((layer) => layer.encoding?.yOffset) ? 1 : 2;
    spec.config.legend = { ...spec.config.legend, columns, labelLimit: 130 };
    if (typeof spec.title === "string") spec.title = spec.title.split(/(?<=\.) /);
    spec.config.axisY = { ...spec.config.axisY, labelLimit: 110 };
  }
  const renderer = marks > 2000 ? "canvas" : "svg";
  await vegaEmbed(chart, spec, { actions: false, renderer, bind: chart.previousElementSibling });
}

// Only the chosen model's figures are drawn, one at a time, so a large report stays responsive.
async function drawShown() {
  document.body.dataset.state = "drawing";
  let chart;
  while ((chart = document.querySelector("figure:not([hidden]) > .chart:not([data-drawn])"))) {
    chart.dataset.drawn = "";
    await draw(chart).catch((error) => {
      chart.textContent = `This figure could not be drawn: ${error.message}`;
      console.error(error);
    });
    await new Promise((resume) => setTimeout(resume));
  }
  document.body.dataset.state = "ready";
}

let drawing = drawShown();

document.getElementById("model")?.addEventListener("change", ({ target }) => {
  document.body.dataset.state = "drawing";
  drawing = drawing.then(async () => {
    const place = [...document.querySelectorAll("section")]
      .find((section) => section.getBoundingClientRect().bottom > 80);
    const before = place.getBoundingClientRect().top;
    for (const element of document.querySelectorAll("[data-model]")) {
      element.hidden = element.dataset.model !== target.value;
    }
    await drawShown();
    // Charts that were hidden when the window last changed have no width.
    dispatchEvent(new Event("resize"));
    scrollBy(0, place.getBoundingClientRect().top - before);
  });
});
