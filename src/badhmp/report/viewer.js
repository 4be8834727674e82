// Draws the page's scenes: skeletons on a canvas, through an orthographic camera that can orbit.
(() => {
  const scenes = JSON.parse(document.getElementById("scenes").textContent);
  const [sceneSelect, canvas, playButton, slider, frameLabel, legend] =
    ["scene-select", "canvas", "play", "slider", "frame-label", "legend"].map((id) => document.getElementById(id));
  const context = canvas.getContext("2d");
  let scene, azimuth, elevation, zoom, frame, hiddenTracks, isPlaying, previousTimestamp, pointer = null;

  function projectPoint(x, y, z) {
    const [centerX, centerY, centerZ] = scene.camera.centers[Math.floor(frame)];
    const scale = (zoom * 0.42 * Math.min(canvas.clientWidth, canvas.clientHeight)) / scene.camera.radius;
    const cameraX = (x - centerX) * Math.cos(azimuth) + (z - centerZ) * Math.sin(azimuth);
    const depth = (z - centerZ) * Math.cos(azimuth) - (x - centerX) * Math.sin(azimuth);
    const cameraY = (y - centerY) * Math.cos(elevation) - depth * Math.sin(elevation);
    return [canvas.clientWidth / 2 + cameraX * scale, canvas.clientHeight / 2 - cameraY * scale];
  }

  function drawLine(start, end, color, width, dashPattern = []) {
    Object.assign(context, { strokeStyle: color, lineWidth: width, lineCap: "round" });
    context.setLineDash(dashPattern);
    context.beginPath();
    context.moveTo(...start);
    context.lineTo(...end);
    context.stroke();
  }

  function drawFloor() {
    const { centers, floorHeight: y } = scene.camera;
    const [x, , z] = centers[Math.floor(frame)].map((value) => Math.round(value / 250) * 250);
    for (let offset = -1000; offset <= 1000; offset += 250) {
      drawLine(projectPoint(x + offset, y, z - 1000), projectPoint(x + offset, y, z + 1000), "#dcdcdc", 1);
      drawLine(projectPoint(x - 1000, y, z + offset), projectPoint(x + 1000, y, z + offset), "#dcdcdc", 1);
    }
  }

  function drawTrack(track, trackIndex) {
    const coordinates = track.frames[Math.floor(frame)], isOverlay = trackIndex > 0;
    const points = scene.jointNames.map((_, joint) => {
      const position = coordinates.slice(3 * joint, 3 * joint + 3);
      return position.includes(null) ? null : projectPoint(...position);
    });
    const bones = points.map((point, joint) => [point, points[scene.parents[joint]] ?? point]);
    if (trackIndex === scene.tracks.length - 1) {
      const { joints, color } = scene.highlight;
      for (const joint of joints) if (points[joint]) drawLine(...bones[joint], color, 10);
    }
    points.forEach((point, joint) => {
      if (!point) return;
      drawLine(...bones[joint], track.color, isOverlay ? 2.5 : 4, isOverlay ? [4 * trackIndex, 5] : []);
      drawLine(point, [point[0] + 0.01, point[1]], track.color, isOverlay ? 4 : 6);
      if (!isOverlay && pointer && Math.hypot(point[0] - pointer[0], point[1] - pointer[1]) < 8) {
        canvas.title = scene.jointNames[joint];
      }
    });
  }

  function drawFrame() {
    const pixelRatio = devicePixelRatio, frameIndex = Math.floor(frame);
    Object.assign(canvas, { width: canvas.clientWidth * pixelRatio, height: canvas.clientHeight * pixelRatio, title: "" });
    context.scale(pixelRatio, pixelRatio);
    canvas.classList.toggle("future", scene.history > 0 && frameIndex >= scene.history);
    drawFloor();
    scene.tracks.forEach((track, trackIndex) => hiddenTracks.has(trackIndex) || drawTrack(track, trackIndex));
    slider.value = frameIndex;
    slider.setAttribute("aria-valuetext", (frameLabel.textContent = scene.frameLabels[frameIndex]));
  }

  function addLegendEntry({ label, color }, lineStyle, trackIndex) {
    const entry = legend.appendChild(document.createElement("label"));
    if (trackIndex !== undefined) {
      const checkbox = Object.assign(document.createElement("input"), { type: "checkbox", checked: true });
      checkbox.onchange = () => {
        if (checkbox.checked) hiddenTracks.delete(trackIndex);
        else hiddenTracks.add(trackIndex);
        drawFrame();
      };
      entry.append(checkbox);
    }
    const swatch = document.createElement("i");
    swatch.style.borderTop = `${lineStyle} ${color}`;
    entry.append(swatch, label);
  }

  function showScene(index) {
    scene = scenes[index];
    ({ azimuth, elevation } = scene.camera);
    [zoom, frame, hiddenTracks] = [1, 0, new Set()];
    const frameCount = scene.frameLabels.length;
    slider.max = frameCount - 1;
    slider.style.setProperty("--history-width", `${(100 * (scene.history || frameCount)) / frameCount}%`);
    document.getElementById("phases").hidden = !scene.history;
    legend.replaceChildren();
    scene.tracks.forEach((track, trackIndex) => addLegendEntry(track, trackIndex ? "3px dashed" : "4px solid", trackIndex));
    if (scene.highlight.label) addLegendEntry(scene.highlight, "8px solid");
    drawFrame();
  }

  function setPlaying(shouldPlay) {
    isPlaying = shouldPlay;
    playButton.textContent = isPlaying ? "Pause" : "Play";
  }

  function seekFrame(frameIndex) {
    setPlaying(false);
    frame = Math.max(0, Math.min(scene.frameLabels.length - 1, Math.floor(frameIndex)));
    drawFrame();
  }

  function moveCamera(azimuthDelta, elevationDelta, zoomFactor = 1) {
    azimuth += azimuthDelta;
    elevation = Math.max(-1.5, Math.min(1.5, elevation + elevationDelta));
    zoom = Math.max(0.25, Math.min(8, zoom * zoomFactor));
    drawFrame();
  }

  function updateAnimation(timestamp) {
    if (isPlaying && previousTimestamp) {
      frame = (frame + (Math.min(timestamp - previousTimestamp, 100) * scene.fps) / 1000) % scene.frameLabels.length;
      drawFrame();
    }
    previousTimestamp = timestamp;
    requestAnimationFrame(updateAnimation);
  }

  const keyHandlers = {
    " ": () => setPlaying(!isPlaying),
    ArrowLeft: () => moveCamera(-0.15, 0),
    ArrowRight: () => moveCamera(0.15, 0),
    ArrowUp: () => moveCamera(0, -0.1),
    ArrowDown: () => moveCamera(0, 0.1),
    "+": () => moveCamera(0, 0, 1.2),
    "-": () => moveCamera(0, 0, 1 / 1.2),
    ",": () => seekFrame(frame - 1),
    ".": () => seekFrame(frame + 1),
    Home: () => seekFrame(0),
    End: () => seekFrame(Infinity),
  };
  canvas.onkeydown = (event) => {
    if (!keyHandlers[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    keyHandlers[event.key]();
  };
  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    pointer = [event.offsetX, event.offsetY];
  };
  canvas.onpointermove = (event) => {
    const previous = pointer;
    pointer = [event.offsetX, event.offsetY];
    if (event.buttons && previous) moveCamera((pointer[0] - previous[0]) / 100, (pointer[1] - previous[1]) / 100);
    else drawFrame();
  };
  playButton.onclick = () => setPlaying(!isPlaying);
  slider.oninput = () => seekFrame(slider.value);
  sceneSelect.onchange = () => showScene(sceneSelect.selectedIndex);
  addEventListener("resize", drawFrame);
  showScene(0);
  setPlaying(!matchMedia("(prefers-reduced-motion: reduce)").matches);
  requestAnimationFrame(updateAnimation);
})();
