// The page is whole without this. It hides runs, and reads out the values under the pointer.
const readout = document.getElementById("readout");
const names = document.querySelectorAll("#runs .name");

for (const box of document.querySelectorAll("#runs input")) {
  box.onchange = () => {
    for (const part of document.querySelectorAll(`[data-run="${box.value}"]`)) part.classList.toggle("off", !box.checked);
  };
}

function pointAt(curve, x) {
  const points = Array.from(curve.querySelector("polyline").points);
  const distances = points.map((point) => Math.abs(point.x - x));
  const nearest = distances.indexOf(Math.min(...distances));
  const dot = curve.querySelector(".pointed");
  dot.setAttribute("cx", points[nearest].x);
  dot.setAttribute("cy", points[nearest].y);
  const [step, value] = JSON.parse(curve.dataset.readings)[nearest];
  const line = document.createElement("div");
  line.append(names[curve.dataset.run].cloneNode(true), ` ${value} at step ${step}`);
  return line;
}

for (const chart of document.querySelectorAll(".charts svg")) {
  chart.onpointerleave = () => (readout.hidden = true);
  chart.onpointermove = (event) => {
    const { x } = new DOMPoint(event.clientX, event.clientY).matrixTransform(chart.getScreenCTM().inverse());
    readout.replaceChildren(...Array.from(chart.querySelectorAll(".curve:not(.off)"), (curve) => pointAt(curve, x)));
    readout.hidden = !readout.hasChildNodes();
    readout.style.left = `${Math.min(event.clientX + 14, innerWidth - readout.offsetWidth - 20)}px`;
    readout.style.top = `${event.clientY + 14}px`;
  };
}
