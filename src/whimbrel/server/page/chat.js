// Whatever a model or the server says enters the page as a text node, never as HTML.

const $ = (id) => document.getElementById(id);
const CHART = { width: 240, height: 64, points: 60 };

let conversation; // the one that is shown
let models = []; // those that can chat, once the server has named them
let running = null; // the AbortController of the answer being written

async function call(path, options = {}) {
  const headers = { "content-type": "application/json" };
  if ($("key").value) headers.authorization = `Bearer ${$("key").value}`;
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) {
    $("key-field").hidden = false;
    throw new Error("This server needs its API key. Enter it under Settings.");
  }
  if (response.status === 404) models = []; // the server now has others, so they are listed again
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the answer was complete.");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

function request(turns, latest) {
  const system = $("system").value.trim();
  const messages = turns.flatMap((turn) => [
    { role: "user", content: questionContent(turn) },
    { role: "assistant", content: turn.answer },
  ]);
  if (system) messages.unshift({ role: "system", content: system });
  const body = {
    model: chosenModel()?.id,
    messages: [...messages, { role: "user", content: questionContent(latest) }],
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
    ...chosenModel()?.interactive_defaults, // for the fields that are left empty
  };
  for (const [name, value] of new FormData($("settings"))) {
    if (value !== "") body[name] = Number(value);
  }
  return JSON.stringify(body);
}

// Replaces only the blocks that changed, so that the others can be selected while an answer grows.
function showMarkdown(parent, text) {
  const [old, fresh] = [[...parent.children], renderMarkdown(text)];
  fresh.forEach((node, index) => {
    if (!old[index]) parent.append(node);
    else if (!old[index].isEqualNode(node)) old[index].replaceWith(node);
  });
  old.slice(fresh.length).forEach((node) => node.remove());
}

// Adds a question and its answer to the log, and returns a function that draws the answer again.
function showTurn(turn) {
  const div = (className, ...children) => element("div", { className }, children);
  const [reasoning, answer, note] = ["reasoning", "answer", "note"].map((it) => div(it));
  const fold = element("details", {}, [element("summary", {}, ["Reasoning"]), reasoning]);
  const asked = div("turn user", ...(turn.images ?? []).map(thumbnail), turn.question);
  $("log").append(asked, div("turn assistant", fold, answer, note));
  function draw() {
    fold.hidden = !turn.reasoning.trim();
    showMarkdown(reasoning, turn.reasoning);
    showMarkdown(answer, turn.answer);
    note.textContent = turn.note;
  }
  draw();
  return draw;
}

function showConversation(chosen) {
  conversation = chosen;
  markCurrent(chosen);
  for (const [name, value] of Object.entries(chosen.settings ?? {})) {
    $("settings").elements[name].value = value;
  }
  showModel(chosen.model);
  $("log").replaceChildren();
  chosen.turns.forEach(showTurn);
  $("log").scrollTop = $("log").scrollHeight;
  showSaved();
}

function switchTo(chosen) {
  running?.abort();
  showError(null);
  showConversation(chosen);
}

function showSaved() {
  const rows = savedConversations().map(({ id, turns }) => {
    const title = turns[0].question.slice(0, 80);
    const open = element("button", { ariaCurrent: id === conversation.id }, [title]);
    const remove = element("button", { ariaLabel: `Delete ${title}`, title: "Delete" }, ["×"]);
    open.onclick = () => id === conversation.id || switchTo(loadConversation(id));
    remove.onclick = () => {
      const deleted = id === conversation.id ? conversation : { id };
      if (deleted === conversation) switchTo(newConversation());
      save(Object.assign(deleted, { turns: [] })); // so that an answer which ends does not restore it
    };
    return element("li", {}, [open, remove]);
  });
  $("saved").replaceChildren(...rows);
}

function save(changed) {
  try {
    saveConversation(changed);
  } catch (error) {
    showError(new Error(`This conversation could not be saved: ${error.message}`));
  }
  showSaved();
}

function showError(error) {
  $("error").textContent = error?.message ?? "";
  $("error").hidden = !error;
}

function rate(from, to) {
  return to.time > from.time ? (1000 * (to.tokens - from.tokens)) / (to.time - from.time) : 0;
}

// `samples` holds the time since sending, in milliseconds, and the tokens so far, for each chunk.
function showFigures(samples, usage) {
  const [first, last] = [samples[0], samples.at(-1)];
  $("wait").textContent = `${Math.round(first.time)} ms`;
  $("generated").textContent = `${usage.completion_tokens} tokens`;
  $("cached").textContent =
    `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} tokens`;
  $("speed").textContent = last.tokens > first.tokens ? rate(first, last).toFixed(1) : "–";

  const stride = Math.max(3, Math.ceil(samples.length / CHART.points));
  const rates = [];
  for (let end = stride; end < samples.length; end += stride) {
    rates.push(rate(samples[end - stride], samples[end]));
  }
  const top = 1.1 * Math.max(1, ...rates);
  const step = CHART.width / Math.max(1, rates.length - 1);
  const points = rates.map((each, index) => `${index * step},${CHART.height * (1 - each / top)}`);
  $("line").setAttribute("points", points.join(" "));
}

async function ask(question, images) {
  const [log, owner] = [$("log"), conversation];
  const turn = { question, images, reasoning: "", answer: "", note: "" };
  const options = { method: "POST", body: request(owner.turns, turn), signal: running.signal };
  function saveAsStopped() {
    turn.note = "Stopped.";
    save(owner);
  }
  const drawTurn = showTurn(turn);
  const [sent, samples] = [performance.now(), []];
  let [frame, latestUsage] = [null, null];
  // Once a frame, however fast chunks come, or the page would have no time left for its buttons.
  function draw() {
    frame = null;
    const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    drawTurn();
    if (follows) log.scrollTop = log.scrollHeight;
    showFigures(samples, latestUsage);
  }
  log.scrollTop = log.scrollHeight;
  owner.turns.push(turn);
  owner.model = chosenModel()?.id;
  owner.settings = { ...Object.fromEntries(new FormData($("settings"))), system: $("system").value };
  save(owner);
  addEventListener("pagehide", saveAsStopped);
  try {
    for await (const { choices, usage } of chunks(await call("v1/chat/completions", options))) {
      if (!choices.length) continue;
      const [{ delta, finish_reason }] = choices;
      turn.reasoning += delta.reasoning_content ?? "";
      turn.answer += delta.content ?? "";
      latestUsage = usage;
      if (finish_reason === "length") turn.note = "Cut at the length limit.";
      samples.push({ time: performance.now() - sent, tokens: usage.completion_tokens });
      frame ??= requestAnimationFrame(draw);
    }
  } catch (error) {
    turn.note = "Stopped.";
    if (error.name !== "AbortError") showError(error);
  }
  removeEventListener("pagehide", saveAsStopped);
  if (samples.length) {
    draw();
  } else {
    // Nothing came of it, so the question goes back to be sent again.
    owner.turns.pop();
    $("prompt").value ||= question;
    attach([...images, ...attached]);
    if (owner === conversation) [...log.children].slice(-2).forEach((node) => node.remove());
  }
  save(owner);
}

function setRunning(controller) {
  running = controller;
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
}

function chosenModel() {
  return models.find(({ id }) => id === $("model").value);
}

// Picks the model of this name if it is served, and suits the page to whichever is picked.
function showModel(name) {
  if (models.some(({ id }) => id === name)) $("model").value = name;
  const model = chosenModel();
  $("attach").hidden = !model?.reads_images;
  for (const name of ["temperature", "top_p", "top_k", "min_p"]) {
    if (model) $("settings").elements[name].placeholder = model.interactive_defaults[name] ?? "off";
  }
}

async function listModels() {
  try {
    const { data } = await (await call("v1/models")).json();
    const chatting = data.filter(({ capabilities }) => capabilities.includes("completion"));
    models = chatting.length ? chatting : data;
    $("model").replaceChildren(...models.map(({ id }) => new Option(id, id)));
    $("model").disabled = models.length < 2;
    showModel(conversation.model);
    showError(null);
  } catch (error) {
    showError(error);
  }
}

$("composer").addEventListener("submit", async (event) => {
  event.preventDefault();
  const question = $("prompt").value.trim();
  if (running || !question || !$("settings").reportValidity()) return;
  const images = attached;
  $("prompt").value = "";
  attach([]);
  showError(null);
  setRunning(new AbortController());
  if (!models.length) await listModels();
  await ask(question, images);
  setRunning(null);
});
$("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    $("composer").requestSubmit();
  }
});
$("attach").addEventListener("click", () => $("files").click());
$("files").addEventListener("change", async ({ target }) => {
  await attachFiles(target.files).catch(showError);
  target.value = ""; // so that the same file can be chosen again
});
$("prompt").addEventListener("paste", ({ clipboardData }) => {
  if (!$("attach").hidden) attachFiles(clipboardData.files).catch(showError);
});
$("stop").addEventListener("click", () => running?.abort());
$("clear").addEventListener("click", () => switchTo(newConversation()));
$("log").addEventListener("click", async ({ target }) => {
  if (!target.matches(".copy")) return;
  await navigator.clipboard.writeText(target.closest("figure").querySelector("pre").textContent);
  target.textContent = "Copied";
  setTimeout(() => (target.textContent = "Copy"), 1500);
});
// Another tab saved something. If it was this conversation, the next turn must follow that one.
addEventListener("storage", ({ key }) => {
  if (running || key !== SAVED.prefix + conversation.id) showSaved();
  else showConversation(loadConversation(conversation.id) ?? newConversation());
});
$("key").addEventListener("change", listModels);
$("model").addEventListener("change", () => showModel());
showConversation(currentConversation() ?? newConversation());
listModels();
