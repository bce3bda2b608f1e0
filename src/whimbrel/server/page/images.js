// The images that go with the next question, as data URLs.

// A larger file is drawn again as a JPEG, since the browser's storage holds only a few megabytes.
const REDRAW = { bytes: 500_000, side: 2048, quality: 0.85 };

let attached = [];

function thumbnail(src) {
  return element("img", { src, alt: "An attached image" });
}

function attach(images) {
  attached = images;
  const buttons = images.map((src, index) => {
    const button = element("button", { ariaLabel: "Remove this image" }, [thumbnail(src)]);
    button.onclick = () => attach(attached.toSpliced(index, 1));
    return button;
  });
  document.getElementById("attached").replaceChildren(...buttons);
}

async function imageUrl(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not an image that this browser can read.`);
  });
  if (file.size <= REDRAW.bytes && /^image\/(png|jpeg|webp|gif)$/.test(file.type)) {
    return new Promise((resolve, reject) => {
      const reader = new FileReader();
      reader.onload = () => resolve(reader.result);
      reader.onerror = () => reject(reader.error);
      reader.readAsDataURL(file);
    });
  }
  const scale = Math.min(1, REDRAW.side / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = element("canvas", { width, height });
  const context = canvas.getContext("2d");
  context.fillStyle = "white";
  context.imageSmoothingQuality = "high";
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", REDRAW.quality);
}

async function attachFiles(files) {
  for (const file of [...files]) {
    const url = await imageUrl(file);
    attach([...attached, url]);
  }
}

// A turn's question, as the content of a message.
function questionContent({ question, images = [] }) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return parts.length ? [...parts, { type: "text", text: question }] : question;
}
