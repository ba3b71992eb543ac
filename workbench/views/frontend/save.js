// Requests a file from the kernel, and downloads it.

const DOWNLOAD_TIMEOUT_MS = 60_000;

function mountSaveButtons(element, model, page) {
  const status = element.appendChild(document.createElement("span"));
  element.append("Save");
  let pendingCount = 0; // other views of this widget receive the reply too
  for (const format of model.get("file_formats")) {
    const button = element.appendChild(document.createElement("button"));
    button.textContent = format.toUpperCase();
    button.className = "jupyter-button";
    button.addEventListener("click", () => {
      pendingCount += 1;
      status.textContent = "Working…";
      model.send({ format });
    });
  }
  page.listen(model, "msg:custom", ({ name, error }, [content]) => {
    if (!pendingCount) return;
    pendingCount -= 1;
    status.textContent = error ?? "";
    if (!content) return;
    const href = URL.createObjectURL(new Blob([content]));
    Object.assign(document.createElement("a"), { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_TIMEOUT_MS);
  });
}
