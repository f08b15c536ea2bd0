// Draws the atlases from the data of explorer.py: on each cohort's sheets, and in a viewer of three planes.
(async () => {
  const byId = (id) => document.getElementById(id);
  const root = byId("explorer");
  const data = JSON.parse(byId("atlas-data").textContent);
  const PLANES = [[1, 2], [0, 2], [0, 1]]; // the axes across and up, in the slice through x, y and z
  const MIN_PIXELS = 400;

  async function unpack(packed) {
    const bytes = Uint8Array.from(atob(packed.data), (sign) => sign.charCodeAt(0));
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
    const Values = { 1: Uint8Array, 2: Uint16Array, 4: Uint32Array }[packed.bytes];
    return new Values(await new Response(stream).arrayBuffer());
  }

  async function unpackAll(holders, names) {
    const each = (holder) => names.map(async (name) => (holder[name] &&= await unpack(holder[name])));
    await Promise.all(holders.flatMap(each));
  }

  function valueAt(volume, point) {
    let place = 0;
    for (let axis = 0; axis < 3; axis++) {
      const index = Math.round((point[axis] - volume.origin[axis]) / volume.step);
      if (index < 0 || index >= volume.shape[axis]) return 0;
      place = place * volume.shape[axis] + index;
    }
    return volume.values[place];
  }

  // The chosen atlas of a cohort, as its label and its data.
  function chosen(cohort) {
    const [k, method] = [Number(byId("k").value), byId("method").value];
    return Object.entries(data.atlases).find(([, one]) => one.cohort === cohort && one.k === k && one.method === method);
  }

  // Fills a canvas from a function that gives a pixel's seed voxel (from 1), grey and light.
  function paint(canvas, [height, width], atlas, pixel) {
    const layer = byId("layer").value;
    const [values, palette] = [atlas[layer], data.palettes[layer]];
    const image = new ImageData(width, height);
    for (let place = 0; place < width * height; place++) {
      const [voxel, grey, light] = pixel(place);
      const colour = voxel && values && palette[values[voxel - 1] - 1];
      for (let band = 0; band < 3; band++) image.data[4 * place + band] = colour ? (colour[band] * light) / 255 : grey;
      image.data[4 * place + 3] = 255;
    }
    const pen = Object.assign(canvas, { width, height }).getContext("2d");
    pen.putImageData(image, 0, 0);
    return Object.assign(pen, { font: `${width / 28}px Arial, sans-serif`, textAlign: "center", fillStyle: "#55606d" });
  }

  function drawCards() {
    root.querySelectorAll(".cards > div").forEach((card, place) => {
      const [label, atlas] = chosen(data.cohorts[place]);
      card.querySelector("h4").textContent = label + (atlas[byId("layer").value] ? "" : " (not split)");
      card.querySelectorAll("canvas").forEach((canvas, order) => {
        const sheet = data.sheets[order];
        const pen = paint(canvas, sheet.shape, atlas, (at) => [sheet.voxel[at], sheet.grey[at], sheet.light[at]]);
        for (const [column, row, text] of sheet.labels) pen.fillText(text, column, row);
      });
    });
    byId("scale").hidden = byId("layer").value !== "stability";
  }

  const { background, seeds } = data;
  const sliders = [..."xyz"].map(byId);
  const planes = [...root.querySelectorAll(".planes canvas")];
  const extent = background.shape.map((size) => (size - 1) * background.step);
  const zoom = MIN_PIXELS / Math.max(...extent); // pixels a millimetre
  const position = () => sliders.map((slider) => Number(slider.value));

  function drawViewer() {
    const [label, atlas] = chosen(byId("cohort").value);
    const centre = position();
    PLANES.forEach(([across, up], axis) => {
      const [width, height] = [across, up].map((along) => Math.round(zoom * extent[along]));
      const point = [...centre];
      const pen = paint(planes[axis], [height, width], atlas, (at) => {
        point[across] = background.origin[across] + ((at % width) + 0.5) / zoom;
        point[up] = background.origin[up] + (height - Math.floor(at / width) - 0.5) / zoom;
        const grey = valueAt(background, point);
        return [valueAt(seeds, point), grey, 170 + grey / 3];
      });
      pen.fillStyle = "#ffffffc0";
      pen.fillRect(zoom * (centre[across] - background.origin[across]), 0, 1, height);
      pen.fillRect(0, height - zoom * (centre[up] - background.origin[up]), width, 1);
      [...(axis ? "LR" : "PA")].forEach((side, right) => pen.fillText(side, right ? width - 12 : 12, 20));
      planes[axis].style.flexGrow = width;
    });
    const voxel = valueAt(seeds, centre);
    const parcel = voxel && atlas.parcels[atlas.labels[voxel - 1] - 1];
    const stability = parcel && atlas.stability ? `, stability ${(atlas.stability[voxel - 1] - 1) / 100}` : "";
    const where = centre.map((at, axis) => `${"xyz"[axis]} = ${at}`).join(", ");
    byId("probe").textContent = `${label} at ${where} mm: ${parcel ? parcel[0] : "no parcel"}${stability}`;
  }

  // Goes to the voxel of a parcel that lies nearest to a point: a bilateral parcel's centre is outside it.
  function visit(atlas, parcel, near) {
    const distance = (voxel) => Math.hypot(...points[voxel].map((at, axis) => at - near[axis]));
    const own = [...points.keys()].filter((voxel) => atlas.labels[voxel] === parcel);
    const nearest = own.reduce((best, voxel) => (distance(voxel) < distance(best) ? voxel : best));
    sliders.forEach((slider, axis) => (slider.value = points[nearest][axis]));
    drawViewer();
  }

  function listParcels() {
    const [, atlas] = chosen(byId("cohort").value);
    const body = byId("parcels").tBodies[0];
    body.replaceChildren();
    atlas.parcels.forEach((cells, place) => {
      const row = body.insertRow();
      for (const cell of cells) {
        const numeric = typeof cell === "number";
        Object.assign(row.insertCell(), { textContent: numeric ? Math.round(cell) : cell, className: numeric ? "n" : "" });
      }
      row.cells[0].prepend(document.createElement("i"));
      row.cells[0].firstChild.style.background = `rgb(${data.palettes.labels[place]})`;
      row.onclick = () => visit(atlas, place + 1, cells.slice(2, 5));
    });
    Object.assign(byId("parcels-file"), { href: encodeURI(atlas.file), textContent: atlas.file.split("/").pop() });
    byId("parcels-dictionary").href = encodeURI(atlas.file.replace(/tsv$/, "json"));
  }

  function pointAt(event, axis) {
    if (!event.buttons) return;
    const [[across, up], box] = [PLANES[axis], planes[axis].getBoundingClientRect()];
    sliders[across].value = background.origin[across] + (extent[across] * (event.clientX - box.left)) / box.width;
    sliders[up].value = background.origin[up] + (extent[up] * (box.bottom - event.clientY)) / box.height;
    drawViewer();
  }

  await unpackAll(Object.values(data.atlases), ["labels", "stability"]);
  await unpackAll(data.sheets, ["voxel", "grey", "light"]);
  await unpackAll([background, seeds], ["values"]);

  const points = []; // of the seed voxels, which the mask is now made to number from 1
  seeds.values = Uint32Array.from(seeds.values, (inside, place) => {
    if (!inside) return 0;
    const [, rows, columns] = seeds.shape;
    const indices = [Math.floor(place / rows / columns), Math.floor(place / columns) % rows, place % columns];
    return points.push(indices.map((index, axis) => seeds.origin[axis] + seeds.step * index));
  });

  const first = data.atlases[data.first];
  for (const name of ["k", "method", "cohort"]) byId(name).value = first[name];
  byId("layer").value = "labels";
  byId("scale").firstElementChild.style.background = `linear-gradient(to right, ${data.palettes.stability.map((rgb) => `rgb(${rgb})`)})`;
  sliders.forEach((slider, axis) => {
    const min = Math.floor(background.origin[axis]);
    Object.assign(slider, { min, max: min + Math.ceil(extent[axis]), oninput: drawViewer });
    planes[axis].onpointerdown = planes[axis].onpointermove = (event) => pointAt(event, axis);
  });
  for (const select of root.querySelectorAll("select")) {
    select.onchange = () => [drawCards, listParcels, drawViewer].forEach((draw) => draw());
  }
  drawCards();
  listParcels();
  visit(first, 1, first.parcels[0].slice(2, 5));
  root.dataset.ready = true;
})();
