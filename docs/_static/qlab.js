// A figure fills the window on a click. On a small screen it keeps its full size, and scrolls.
function enlarge(figure) {
  const dialog = document.body.appendChild(document.createElement("dialog"));
  const large = dialog.appendChild(new Image());
  large.src = figure.src;
  large.alt = figure.alt;
  large.style.minWidth = `${figure.naturalWidth}px`;
  large.style.minHeight = `${figure.naturalHeight}px`;
  dialog.onclick = () => dialog.close();
  dialog.onkeydown = (event) => event.stopPropagation(); // or the search would take Escape for itself
  dialog.onclose = () => dialog.remove();
  dialog.showModal();
}

document.addEventListener("DOMContentLoaded", () => {
  for (const figure of document.querySelectorAll("article img")) {
    figure.tabIndex = 0;
    figure.title = "Click to enlarge";
    figure.onclick = () => enlarge(figure);
    figure.onkeyup = (event) => event.key === "Enter" && enlarge(figure);
  }
  // A long column name may break after an underscore.
  for (const heading of document.querySelectorAll(".output thead th:not(:has(*))")) {
    const parts = heading.textContent.split(/(?<=_)/);
    heading.replaceChildren(...parts.flatMap((part) => [part, document.createElement("wbr")]));
  }
  // A table that would hide its last columns shrinks, as long as it can still be read.
  for (const box of document.querySelectorAll(".output, .table-wrapper")) {
    const table = box.querySelector("table");
    const share = (box.clientWidth - 8) / box.scrollWidth;
    if (table && box.scrollWidth > box.clientWidth && share > 0.7) table.style.zoom = share;
  }
});
