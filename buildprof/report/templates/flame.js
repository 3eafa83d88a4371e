// Time axes, and zooming the flame charts. Boxes place themselves, in CSS, from --from and --span.
const TICKS = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 21600, 43200];
const PIXELS_A_TICK = 70;
const SHORTEST_VIEW = 0.01;

function drawAxis(axis, from, span) {
  const least = span / Math.max(2, axis.clientWidth / PIXELS_A_TICK);
  const step = TICKS.find((tick) => tick >= least) ?? Math.ceil(least / 86400) * 86400;
  const [size, unit] = step >= 3600 ? [3600, "h"] : step >= 60 ? [60, "min"] : [1, "s"];
  const ticks = [];
  for (let index = Math.ceil(from / step); index * step < from + span - least * 0.6; index++) {
    const tick = make("i", { textContent: `${+((index * step) / size).toFixed(3)} ${unit}` });
    tick.style.left = `${(100 * (index * step - from)) / span}%`;
    ticks.push(tick);
  }
  axis.replaceChildren(...ticks);
}

for (const axis of all(".axis[data-seconds]")) {
  new ResizeObserver(() => drawAxis(axis, 0, +axis.dataset.seconds)).observe(axis);
}

function zoomable(flame) {
  const total = +flame.dataset.seconds;
  const [area, axis, memory, caption] = [".lanes", ".axis", ".memory", ".chosen"].map((it) => flame.querySelector(it));
  const lanes = all(".lane", flame);
  const startOf = (box) => +box.style.getPropertyValue("--at");
  const lengthOf = (box) => +box.style.getPropertyValue("--for");
  let [from, span, current, drag] = [0, total, null, null];

  function view(start, length) {
    span = Math.min(total, Math.max(length, SHORTEST_VIEW));
    from = Math.max(0, Math.min(start, total - span));
    flame.style.setProperty("--from", from);
    flame.style.setProperty("--span", span);
    memory?.setAttribute("viewBox", `${from} -4 ${span} 104`);
    drawAxis(axis, from, span);
  }

  function zoom(factor, anchor = 0.5) {
    if (factor) view(from + anchor * span * (1 - 1 / factor), span / factor);
    else view(0, total);
  }

  const zoomTo = (box) => view(startOf(box) - 0.05 * lengthOf(box), 1.1 * lengthOf(box));

  function describe(box) {
    caption.textContent = box ? `${box.textContent}, from ${+startOf(box).toFixed(2)} s` : "";
  }

  function choose(box) {
    if (!box) return;
    current?.classList.remove("current");
    (current = box).classList.add("current");
    describe(box);
    if (startOf(box) > from + span || startOf(box) + lengthOf(box) < from) view(startOf(box) - span / 10, span);
  }

  // The box in the next lane that shares most time with the current one.
  function across(step) {
    const overlap = (box) =>
      Math.min(startOf(box) + lengthOf(box), startOf(current) + lengthOf(current)) - Math.max(startOf(box), startOf(current));
    const lane = lanes[lanes.indexOf(current.parentElement) + step];
    return lane && [...lane.children].reduce((best, box) => (overlap(box) > overlap(best) ? box : best));
  }

  const move = (next) => () => choose(current ? next() : lanes[0].firstElementChild);
  const keys = {
    ArrowLeft: move(() => current.previousElementSibling),
    ArrowRight: move(() => current.nextElementSibling),
    ArrowUp: move(() => across(-1)),
    ArrowDown: move(() => across(1)),
    Enter: () => current && zoomTo(current),
    Escape: () => zoom(0),
    "+": () => zoom(2),
    "=": () => zoom(2),
    "-": () => zoom(0.5),
  };
  area.addEventListener("keydown", (event) => {
    if (event.key in keys && !(event.ctrlKey || event.metaKey || event.altKey)) {
      event.preventDefault();
      keys[event.key]();
    }
  });
  area.addEventListener("pointerdown", (event) => (drag = { x: event.clientX, from, moved: false }));
  area.addEventListener("pointermove", (event) => {
    if (drag && event.buttons && (drag.moved ||= Math.abs(event.clientX - drag.x) > 4)) {
      view(drag.from - ((event.clientX - drag.x) / axis.clientWidth) * span, span);
    } else describe(event.target.closest(".box") ?? current);
  });
  area.addEventListener("click", (event) => {
    const box = event.target.closest(".box");
    if (box && !drag?.moved) {
      choose(box);
      zoomTo(box);
    }
    drag = null;
  });
  area.addEventListener("wheel", (event) => {
    if (!(event.ctrlKey || event.metaKey)) return; // the plain wheel scrolls the page
    event.preventDefault();
    zoom(Math.exp(-event.deltaY / 300), (event.clientX - axis.getBoundingClientRect().left) / axis.clientWidth);
  }, { passive: false });
  for (const button of all("[data-zoom]", flame)) button.addEventListener("click", () => zoom(+button.dataset.zoom));
  new ResizeObserver(() => view(from, span)).observe(axis);
}

all(".flame").forEach(zoomable);
