// Add "Save SVG" and "Save PNG" buttons to every figure.
(() => {
  const PNG_SCALE = 3;

  // `element` is an <img> of an SVG, or an inline <svg>.
  function getSvgUri(element) {
    return element.src ?? `data:image/svg+xml,${encodeURIComponent(new XMLSerializer().serializeToString(element))}`;
  }

  async function renderPngUri(element) {
    const image = new Image();
    image.src = getSvgUri(element);
    await image.decode();
    const canvas = document.createElement("canvas");
    canvas.width = PNG_SCALE * image.width;
    canvas.height = PNG_SCALE * image.height;
    canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
    return canvas.toDataURL();
  }

  function downloadFile(uri, fileName) {
    const link = document.createElement("a");
    link.href = uri;
    link.download = fileName;
    link.click();
  }

  for (const figure of document.querySelectorAll("figure")) {
    const buttons = figure.appendChild(document.createElement("div"));
    buttons.className = "save-buttons";
    for (const [extension, createUri] of Object.entries({ svg: getSvgUri, png: renderPngUri })) {
      const button = buttons.appendChild(document.createElement("button"));
      button.textContent = `Save ${extension.toUpperCase()}`;
      button.addEventListener("click", async () => {
        downloadFile(await createUri(figure.querySelector("img, svg")), `${figure.dataset.name}.${extension}`);
      });
    }
  }
})();
