// The controls of the map. The chart is the Vega-Lite specification from `build_map_page_data` in charts/map_spec.py.
(() => {
  const { spec, colourings, hasLabels } = JSON.parse(document.getElementById("map-data").textContent);
  const views = spec.params.find(({ name }) => name === "views").value;
  const adapters = spec.datasets.adapters;
  const getElement = (name) => document.getElementById(`map-${name}`);
  const controls = Object.fromEntries(["view", "x", "y", "colour", "search"].map((name) => [name, getElement(name)]));
  const plot = getElement("plot");
  const tooltip = getElement("tooltip");

  const ZOOM_FACTOR = 1.6;
  // In pixels.
  const MIN_WIDTH_FOR_SIDE_LEGEND = 600;
  const HEIGHT_RANGE = [320, 540];
  const LEGEND_CHARACTER_WIDTH = 7;
  const TOOLTIP_OFFSET = 12;

  let chart = null;
  let renderedWidth = 0;
  let renderQueue = Promise.resolve();

  function getParameters() {
    const [viewIndex, xIndex, yIndex, colourIndex] = ["view", "x", "y", "colour"].map((name) => controls[name].selectedIndex);
    return { viewIndex, xIndex, yIndex, colourIndex };
  }

  function getValue(adapter, colourIndex) {
    const value = adapter.values[colourIndex];
    const { categories } = colourings[colourIndex];
    return categories ? categories[value] : value;
  }

  // The indices of the label, and of the colouring in use.
  function listShownColourings() {
    return [...new Set([...(hasLabels ? [0] : []), controls.colour.selectedIndex])];
  }

  // A query that equals a label or a category selects its adapters. Any other query is matched against the names.
  function searchAdapters(query) {
    if (!query) return { matches: null, status: "Hover for details, drag to pan, Ctrl + scroll to zoom." };
    const formatResult = (matches, criterion) => {
      const count = matches.filter(Boolean).length;
      return { matches, status: `${count} of ${adapters.length} ${count === 1 ? "has" : "have"} ${criterion}.` };
    };
    const lowerQuery = query.toLowerCase();
    for (const colourIndex of listShownColourings()) {
      const { title, categories } = colourings[colourIndex];
      const category =
        categories?.find((text) => text === query) ?? categories?.find((text) => text.toLowerCase() === lowerQuery);
      if (category) {
        return formatResult(adapters.map((adapter) => getValue(adapter, colourIndex) === category), `${title} ${category}`);
      }
    }
    return formatResult(adapters.map(({ name }) => name.toLowerCase().includes(lowerQuery)), `“${query}” in the name`);
  }

  function showTooltip(handler, event, item, name) {
    tooltip.hidden = !name;
    if (!name) return;
    const { viewIndex, xIndex, yIndex } = getParameters();
    const adapter = adapters[item.datum.index];
    const entries = [
      ...listShownColourings().map((index) => [colourings[index].title, getValue(adapter, index)]),
      ["keying", { 1: "positive", [-1]: "negative" }[adapter.keying]],
      ...[xIndex, yIndex].map((index) => [views[viewIndex].axes[index].title, adapter.coordinates[viewIndex][index]]),
    ];
    const lines = entries.filter(([, value]) => (value ?? "") !== "").map((entry) => entry.join(": "));
    const heading = Object.assign(document.createElement("b"), { textContent: adapter.name });
    tooltip.replaceChildren(heading, lines.join("\n"));
    tooltip.style.left = "0";
    const { clientWidth, clientHeight } = document.documentElement;
    tooltip.style.left = `${Math.min(event.clientX + TOOLTIP_OFFSET, clientWidth - tooltip.offsetWidth)}px`;
    tooltip.style.top = `${Math.min(event.clientY + TOOLTIP_OFFSET, clientHeight - tooltip.offsetHeight)}px`;
  }

  function buildSpec(parameters, width) {
    const result = structuredClone(spec);
    for (const parameter of result.params) parameter.value = parameters[parameter.name] ?? parameter.value;
    result.layer.find(({ name }) => name === "points").encoding.color = colourings[parameters.colourIndex].encoding;
    for (const { encoding } of result.layer.filter((layer) => layer.encoding?.x)) {
      const { axes } = views[parameters.viewIndex];
      encoding.x.axis.title = axes[parameters.xIndex].title;
      encoding.y.axis.title = axes[parameters.yIndex].title;
    }
    if (width < MIN_WIDTH_FOR_SIDE_LEGEND) {
      const labels = result.params.find(({ name }) => name === "legendLabels").value[parameters.colourIndex];
      const entryLength = Math.max(8, ...labels.map((label) => label.length)) + 4;
      const columns = Math.max(1, Math.floor((0.8 * width) / (LEGEND_CHARACTER_WIDTH * entryLength)));
      Object.assign(result.config.legend, { orient: "bottom", columns, layout: { bottom: { direction: "vertical" } } });
    }
    const height = Math.min(Math.max(0.6 * width, HEIGHT_RANGE[0]), HEIGHT_RANGE[1]);
    return { ...result, width, height, autosize: { type: "fit-x", contains: "padding" } };
  }

  // Return the visible domains, divided by `zoomFactor` about their centres.
  function computeDomains(zoomFactor) {
    const [xDomain, yDomain] = ["x", "y"].map((channel) => {
      const [low, high] = chart.view.scale(channel).domain();
      return [-1, 1].map((sign) => (low + high + (sign * (high - low)) / zoomFactor) / 2);
    });
    return { xDomain, yDomain };
  }

  // `zoomFactor` is relative to the visible region. With null, the map shows every adapter.
  async function renderMap(zoomFactor) {
    const { matches, status } = searchAdapters(controls.search.value.trim());
    const domains = chart && zoomFactor ? computeDomains(zoomFactor) : {};
    if (zoomFactor !== 1) plot.classList.toggle("zoomed", zoomFactor !== null);
    renderedWidth = plot.clientWidth;
    plot.style.minHeight = `${plot.clientHeight}px`; // the page must not scroll while the chart is replaced
    tooltip.hidden = true;
    chart?.finalize();
    // `ast` interprets the expressions, since the Content-Security-Policy forbids compiling them.
    const options = { mode: "vega-lite", renderer: "svg", ast: true, actions: false, tooltip: showTooltip };
    chart = await vegaEmbed(plot, buildSpec({ ...getParameters(), matches, ...domains }, renderedWidth), options);
    plot.style.minHeight = "";
    getElement("status").textContent = status;
  }

  function scheduleRender(zoomFactor) {
    plot.ariaBusy = "true";
    const render = renderQueue.then(() => renderMap(zoomFactor)).catch(reportError);
    renderQueue = render;
    render.then(() => {
      if (renderQueue === render) plot.ariaBusy = "false";
    });
  }

  function setOptions(select, entries, selectedIndex) {
    select.replaceChildren(...entries.map(({ title }, index) => new Option(title, index)));
    select.selectedIndex = selectedIndex < entries.length ? selectedIndex : 0;
  }

  // The axes keep their indices if the view has both.
  function setAxisOptions(xIndex, yIndex) {
    const { axes } = views[controls.view.selectedIndex];
    const hasBothAxes = Math.max(xIndex, yIndex) < axes.length;
    setOptions(controls.x, axes, hasBothAxes ? xIndex : 0);
    setOptions(controls.y, axes, hasBothAxes ? yIndex : 1);
  }

  const state = history.state?.map ?? { viewIndex: 0, xIndex: 0, yIndex: 1, colourIndex: 0, query: "" };
  setOptions(controls.view, views, state.viewIndex);
  setAxisOptions(state.xIndex, state.yIndex);
  setOptions(controls.colour, colourings, state.colourIndex);
  controls.search.value = state.query;

  for (const [name, control] of Object.entries(controls)) {
    control.addEventListener("input", () => {
      if (name === "view") setAxisOptions(controls.x.selectedIndex, controls.y.selectedIndex);
      scheduleRender(name === "colour" || name === "search" ? 1 : null);
      history.replaceState({ map: { ...getParameters(), query: controls.search.value } }, "");
    });
  }
  for (const [name, zoomFactor] of [["zoom-in", ZOOM_FACTOR], ["zoom-out", 1 / ZOOM_FACTOR], ["reset", null]]) {
    getElement(name).addEventListener("click", () => scheduleRender(zoomFactor));
  }
  new ResizeObserver(() => {
    if (plot.clientWidth !== renderedWidth) scheduleRender(1);
  }).observe(plot);
})();
