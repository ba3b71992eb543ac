// Shows HTML, without MathJax, and sends the key of a clicked row to the kernel.

function mountPanel(element, model, page) {
  const showHtml = () => {
    element.innerHTML = model.get("html");
    // Only this panel scrolls to its selected row, not the notebook.
    const row = element.querySelector(".selected")?.getBoundingClientRect();
    const panel = element.getBoundingClientRect();
    if (!row) element.scrollTop = 0;
    else if (row.top < panel.top || row.bottom > panel.bottom) {
      element.scrollTop += row.top - panel.top - panel.height / 2;
    }
    page.scheduleSnapshot();
  };
  const selectRow = (event) => {
    const row = event.target.closest("[data-key]");
    if (row) model.send({ key: row.dataset.key });
  };
  element.addEventListener("click", selectRow);
  element.addEventListener("keydown", (event) => event.key === "Enter" && selectRow(event));
  page.listen(model, "change:html", showHtml);
  page.listen(model, "msg:custom", () => element.scrollIntoView({ block: "nearest" }));
  showHtml();
}
