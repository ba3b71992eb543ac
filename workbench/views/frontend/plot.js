// Draws a plotly figure, and sends click and drag events to the kernel.

// The kernel sends plotly.js, so that no notebook has to store it. Each page asks at most once.
function loadPlotly(page) {
  if (globalThis.workbenchPlotly) return Promise.resolve(globalThis.workbenchPlotly);
  return (page.plotly ??= new Promise((resolve) => {
    page.listen(page.model, "msg:custom", (_, [source]) => {
      if (!globalThis.workbenchPlotly) {
        const module = { exports: {} };
        new Function("module", new TextDecoder().decode(source))(module);
        globalThis.workbenchPlotly = module.exports;
      }
      resolve(globalThis.workbenchPlotly);
    });
    page.model.send({ library: true });
  }));
}

// Combines plotly's layers, except the one for hover labels, into a standalone SVG document.
function serializePlot(element) {
  const [graphLayer, annotationLayer] = element.querySelectorAll(".main-svg");
  const svg = graphLayer.cloneNode(true);
  svg.append(...annotationLayer.cloneNode(true).children);
  svg.setAttribute("viewBox", `0 0 ${svg.getAttribute("width")} ${svg.getAttribute("height")}`);
  return new XMLSerializer().serializeToString(svg);
}

function mountPlot(element, model, page) {
  const plot = element.appendChild(document.createElement("div"));
  const ready = loadPlotly(page);
  let drawnState = null;
  let queue = Promise.resolve();
  plot.textContent = "Waiting for the kernel…";

  function addListeners() {
    plot.on("plotly_click", ({ points: [point] }) =>
      model.send({ key: point.data.meta, index: point.pointIndex ?? point.pointNumber }),
    );
    plot.on("plotly_clickannotation", ({ annotation }) => model.send({ key: annotation.name }));
    plot.on("plotly_relayout", (change) => {
      if (!Object.keys(change).some((name) => name.startsWith("shapes["))) return;
      const { x0, y0, x1, y1 } = plot.layout.shapes[0];
      model.send({ corners: [x0, y0, x1, y1] });
    });
  }

  async function draw() {
    const Plotly = await ready;
    const spec = model.get("spec");
    const color = getComputedStyle(element).color;
    const width = element.clientWidth;
    const state = [spec, color, width].join();
    if (!spec || !width) return;
    if (state !== drawnState) {
      if (!drawnState) plot.textContent = "";
      const { data, layout } = JSON.parse(spec);
      await Plotly.react(plot, data, { ...layout, width, font: { color } }, {
        displayModeBar: false,
        showTips: false,
        edits: { shapePosition: layout.shapes?.[0]?.name === "movable" },
      });
      if (!drawnState) addListeners();
      drawnState = state;
    }
    page.scheduleSnapshot();
  }

  // Draws are serialized. The first queued draw renders the newest figure, and the rest are no-ops.
  const update = () => (queue = queue.then(draw).catch((error) => {
    plot.textContent = `The figure could not be rendered: ${error}`;
    plot.setAttribute("role", "alert");
  }));
  const resizeObserver = new ResizeObserver(update);
  const themeObserver = new MutationObserver(update);
  resizeObserver.observe(element);
  themeObserver.observe(document.body, { attributeFilter: ["data-jp-theme-name", "class"] });
  page.listen(model, "change:spec", update);
  page.signal.addEventListener("abort", () => {
    resizeObserver.disconnect();
    themeObserver.disconnect();
    if (drawnState) ready.then((Plotly) => Plotly.purge(plot));
  });
}
