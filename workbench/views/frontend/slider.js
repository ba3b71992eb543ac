// A slider with a text field. The slider moves in steps, and a typed value is used exactly.

const OFF_TEXT = "off";

function mountSlider(element, model, page) {
  element.innerHTML = '<span></span><input type="range"><input type="text" inputmode="decimal">';
  const [label, range, field] = element.children;
  const isOptional = model.get("is_optional");
  label.textContent = model.get("description");
  element.title = model.get("tooltip") ?? "";
  for (const name of ["min", "max", "step"]) range[name] = model.get(name);
  for (const input of [range, field]) input.ariaLabel = model.get("description");

  const readRange = () =>
    isOptional && range.valueAsNumber === model.get("max") ? null : range.valueAsNumber;
  const showValue = () => {
    range.value = model.get("value") ?? model.get("max");
    field.value = model.get("value") ?? OFF_TEXT;
    field.setCustomValidity("");
  };
  const showDisabled = () => (range.disabled = field.disabled = model.get("disabled"));
  const sendValue = (value) => {
    model.set("value", value);
    model.save_changes();
  };

  range.addEventListener("input", () => {
    field.value = readRange() ?? OFF_TEXT;
    if (model.get("continuous_update")) sendValue(readRange());
  });
  range.addEventListener("change", () => sendValue(readRange()));
  field.addEventListener("input", () => field.setCustomValidity(""));
  const submitText = () => {
    const text = field.value.trim().toLowerCase();
    const value = Number(text.replace(",", "."));
    if (isOptional && (!text || text === OFF_TEXT)) sendValue(null);
    else if (text && Number.isFinite(value)) sendValue(value);
    else {
      field.setCustomValidity(`“${field.value}” is not a number.`);
      field.reportValidity();
    }
  };
  field.addEventListener("change", submitText);
  field.addEventListener("keydown", (event) => event.key === "Enter" && submitText());
  page.listen(model, "change:value", showValue);
  page.listen(model, "change:disabled", showDisabled);
  showValue();
  showDisabled();
}
