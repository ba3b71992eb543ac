// Draws the components of one page, and monitors its connection to the kernel.
// page.py concatenates the scripts of this directory into one module.

const POLL_INTERVAL_MS = 200;
const SNAPSHOT_DELAY_MS = 700;
const MOUNT_FUNCTIONS = {
  plot: mountPlot,
  panel: mountPanel,
  slider: mountSlider,
  upload: mountUpload,
  save: mountSaveButtons,
};

function isKernelConnected(pageModel) {
  const manager = pageModel.widget_manager;
  // `comm_live` stays true after a shutdown, which only JupyterLab's `kernel` reveals.
  const hasComm = !("kernel" in manager) || Boolean(manager.kernel?.hasComm(pageModel.model_id));
  return pageModel.comm_live && hasComm;
}

async function render({ model, el, signal }) {
  const manager = model.widget_manager;
  const pageModel = await manager.get_model(model.get("page_id"));
  el.innerHTML = '<style></style><div class="wb-status" role="status"></div>';
  const [style, status] = el.children;
  const snapshotSelector = `.wb-snapshot-${pageModel.model_id}`;
  let root = null;
  let snapshotTimer = null;
  let wasConnected = false;

  const page = {
    model: pageModel,
    signal,
    isConnected: () => isKernelConnected(pageModel),
    listen(target, eventName, listener) {
      target.on(eventName, listener);
      signal.addEventListener("abort", () => target.off(eventName, listener));
    },
    scheduleSnapshot() {
      clearTimeout(snapshotTimer);
      snapshotTimer = setTimeout(sendSnapshot, SNAPSHOT_DELAY_MS);
    },
  };

  function sendSnapshot() {
    if (signal.aborted || !page.isConnected() || !root.clientWidth) return;
    const plots = [...root.querySelectorAll(".wb-plot:has(.main-svg)")];
    const entries = plots
      .filter((plot) => plot.clientWidth)
      .map((plot) => [plot.dataset.modelId, serializePlot(plot)]);
    pageModel.send({ plots: Object.fromEntries(entries) });
  }

  async function mountComponent(element) {
    const idClass = [...element.classList].find((name) => name.startsWith("wb-id-"));
    element.dataset.modelId = idClass.slice("wb-id-".length);
    element.dataset.lmSuppressShortcuts = "true"; // keys go to the control, not to JupyterLab
    const component = await manager.get_model(element.dataset.modelId);
    MOUNT_FUNCTIONS[component.get("kind")](element, component, page);
  }

  function updatePage() {
    root ??= el.closest(".wb-page");
    if (!root) return;
    const isConnected = page.isConnected();
    wasConnected ||= isConnected;
    // A widget that is restored from a saved state cannot load plotly.js, so the snapshot shows.
    root.classList.toggle("wb-restored", !wasConnected);
    if (!wasConnected) return;
    style.textContent ||= `${snapshotSelector}, .jp-OutputArea-child:has(${snapshotSelector})
      { display: none !important; }`;
    root.classList.toggle("wb-disconnected", !isConnected);
    const message = isConnected ? "" : model.get("disconnected_message");
    if (status.textContent !== message) status.textContent = message;
    root.querySelectorAll(".wb-component:not([data-model-id])").forEach(mountComponent);
  }

  const timer = setInterval(updatePage, POLL_INTERVAL_MS);
  return () => clearInterval(timer);
}

export default { render };
