// A picture in a frame that zooms around the pointer and can be dragged.

const MOST = 16;

// Among many pictures the wheel has to scroll, so it zooms only one that stands `alone`.
export function zoomable(image, alone) {
  const frame = document.createElement("div");
  frame.className = "frame";
  frame.append(image);
  image.draggable = false;
  let scale = 1;
  let left = 0;
  let top = 0;

  function place() {
    left = Math.min(0, Math.max(left, frame.clientWidth * (1 - scale)));
    top = Math.min(0, Math.max(top, frame.clientHeight * (1 - scale)));
    image.style.transform = `translate(${left}px, ${top}px) scale(${scale})`;
  }

  function zoomTo(wanted, x, y) {
    const factor = Math.min(MOST, Math.max(1, wanted)) / scale;
    left = x - (x - left) * factor;
    top = y - (y - top) * factor;
    scale *= factor;
    place();
  }

  frame.addEventListener("wheel", (event) => {
    if (!alone) return;
    event.preventDefault();
    const box = frame.getBoundingClientRect();
    zoomTo(scale * (event.deltaY < 0 ? 1.25 : 0.8), event.clientX - box.left, event.clientY - box.top);
  });
  frame.addEventListener("pointermove", (event) => {
    if (event.buttons === 1) {
      left += event.movementX;
      top += event.movementY;
      place();
    }
  });
  frame.zoomOneStep = () => zoomTo(scale >= 4 ? 1 : scale * 2, frame.clientWidth / 2, frame.clientHeight / 2);
  return frame;
}
