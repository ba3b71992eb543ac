// Uploads one image in chunks, because Jupyter drops the connection on a message of 10 MB.

const CHUNK_BYTES = 1 << 20;

function mountUpload(element, model, page) {
  element.innerHTML =
    '<label>Upload an image<input type="file" accept="image/*"></label><span></span>';
  const [input, status] = [element.querySelector("input"), element.querySelector("span")];
  input.addEventListener("change", async () => {
    const [file] = input.files;
    if (file && page.isConnected()) {
      status.textContent = `Working on ${file.name}…`;
      for (let start = 0; start === 0 || start < file.size; start += CHUNK_BYTES) {
        const chunk = await file.slice(start, start + CHUNK_BYTES).arrayBuffer();
        const last = start + CHUNK_BYTES >= file.size;
        model.send({ name: file.name, first: !start, last }, null, [chunk]);
      }
    }
    input.value = ""; // allows the same file to be selected again
  });
  page.listen(model, "msg:custom", () => (status.textContent = ""));
}
