// The page's behaviour: its forms, its keys and its requests.

import { comparison, differences, fields, hits, howMuchWasRead, make, plain, spans, withFields } from "./views.js";

const WORDING = {
  continuation: ["Suggest", "Type, then click a continuation to go on."],
  rewrite: ["Restore", "Restore a text, and see what changed."],
  spans: ["Tag", "Find the entities in a text."],
  search: ["Search", "Find the rows that are nearest in meaning."],
  similarity: ["Compare", "See how near two texts are in meaning."],
  label: ["Classify", "See how likely each label is."],
  labels: ["Label", "See which labels apply."],
  number: ["Predict", "See the number that the model gives a text."],
  text: ["Write", "Have the model write from a text."],
};
const TYPING_PAUSE_MS = 600, SLOW_SECONDS = 3;

const sum = (u, v, term) => u.reduce((total, x, n) => total + term(x, v[n]), 0);
const dot = (u, v) => sum(u, v, (x, y) => x * y);
const SIMILARITIES = {
  cosine: (u, v) => dot(u, v) / Math.sqrt(dot(u, u) * dot(v, v)),
  dot,
  euclidean: (u, v) => -Math.sqrt(sum(u, v, (x, y) => (x - y) ** 2)),
  manhattan: (u, v) => -sum(u, v, (x, y) => Math.abs(x - y)),
};

const byId = (id) => document.getElementById(id);
let models = [], key = "", seed = 0, pending = new AbortController(), typing;
// The boxes outlive a change of model, and so do the drafts in them.
const everyBox = [];
const model = () => models[byId("model").selectedIndex];
const boxes = () => everyBox.slice(0, model().inputs.length);
const texts = () => boxes().map((box) => box.value);
const shows = () => (model().shows === "label" && model().threshold != null ? "similarity" : model().shows);

async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  // A header holds bytes, and the server's key is in UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const options = body && { method: "POST", body: JSON.stringify({ model: model().id, ...body }) };
  const response = await fetch(path, { headers, signal, ...options }).catch(() => {
    throw new Error("The server can't be reached. Check that nlpkit serve is still running, then try again.");
  });
  if (response.status === 401) {
    byId("unlock").hidden = false;
    byId("key").focus();
    byId("key").select();
    throw new Error(key ? "That API key is wrong. Enter it again." : "This server needs an API key.");
  }
  const answer = await response.json().catch(() => null);
  if (response.ok && answer) return answer;
  throw new Error(answer?.error?.message ?? `The server's answer can't be read (HTTP ${response.status}). Try again.`);
}

function suggestions(continuations) {
  const buttons = [...new Set(continuations)].filter(Boolean).map((text) => {
    const button = make("button", text);
    // The second click of a double click may land on one of the next suggestions.
    button.onclick = (event) => event.detail < 2 && continueWith(text);
    return button;
  });
  return buttons.length ? buttons : [make("small", "The model has nothing to add to this text.")];
}

function continueWith(text) {
  const [box] = boxes();
  box.focus();
  box.setSelectionRange(box.value.length, box.value.length);
  document.execCommand("insertText", false, text); // No other way of editing can be undone.
  run();
}

async function answer(texts, signal) {
  if (shows() === "search") {
    const reply = await call("search", { query: texts[0] }, signal);
    return [...howMuchWasRead(reply.characters_read?.[0], texts, "first"), ...hits(reply.results[0])];
  }
  if (model().shows === "similarity") {
    const { data } = await call("v1/embeddings", { input: texts }, signal);
    const score = SIMILARITIES[model().similarity ?? "cosine"](...data.map((item) => item.embedding));
    const notes = data.flatMap((item, n) => howMuchWasRead(item.characters_read, [texts[n]], "first", ` of the ${model().inputs[n]}`));
    return [...notes, ...comparison(score, { similarity: "cosine", threshold: null, ...model() })];
  }
  const continues = shows() === "continuation";
  const sampling = continues && { n: 4, max_tokens: 16, seed: seed++ };
  const reply = await call("predict", { inputs: [texts], ...sampling }, signal);
  const part = texts.length > 1 ? "" : continues ? "last" : "first";
  return [...howMuchWasRead(reply.characters_read?.[0], texts, part), ...view(texts[0], reply.outputs[0])];
}

function view(text, output) {
  if (shows() === "similarity") return comparison(output.score, model());
  return withFields(output, model().output, (value) => {
    switch (shows()) {
      case "continuation": return suggestions(value);
      case "rewrite": return differences(text, [value].flat()[0]);
      case "spans": return spans(text, value);
      case "messages": return [fields(value.map(({ role, content }) => [role, content]))];
      default: return plain(value, shows() === "labels" ? "No label applies." : "The model's answer is empty.");
    }
  }, shows() === "label");
}

// Take away whatever was shown or asked for. The server drops a request that is aborted.
function clear() {
  clearTimeout(typing);
  pending.abort();
  byId("result").replaceChildren();
  byId("result").ariaBusy = "false";
  byId("error").textContent = byId("status").textContent = "";
  byId("stop").hidden = true;
}

function showWaiting(signal) {
  const started = Date.now();
  byId("result").ariaBusy = "true";
  byId("status").textContent = "Working…";
  const ticking = setInterval(() => {
    const seconds = Math.round((Date.now() - started) / 1000);
    if (seconds < SLOW_SECONDS) return;
    byId("status").textContent = `Still working, after ${seconds} seconds…`;
    byId("stop").hidden = false;
  }, 1000);
  signal.onabort = () => clearInterval(ticking);
}

async function run() {
  clear();
  const blank = boxes().find((box) => !box.value.trim());
  if (blank) {
    byId("error").textContent = boxes().length > 1 ? "Type some text in each box first." : "Type some text first.";
    return blank.focus();
  }
  const { signal } = (pending = new AbortController());
  showWaiting(signal);
  let shown = [], failure = "";
  try {
    shown = await answer(texts(), signal);
  } catch (error) {
    failure = error.message;
  }
  if (signal.aborted) return;
  clear();
  byId("error").textContent = failure;
  byId("result").replaceChildren(...shown);
}

function boxName(name, n) {
  if (model().inputs.includes("text_b")) return ["First text", "Second text"][n] ?? name;
  return name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");
}

function showModel() {
  clear();
  [byId("go").textContent, byId("hint").textContent] = WORDING[shows()] ?? ["Run", ""];
  byId("unfinished").hidden = !model().unfinished;
  byId("shortcut").textContent = shows() === "search" ? "or press Enter" : "or press Ctrl+Enter";
  byId("inputs").replaceChildren(...model().inputs.map((name, n) => {
    const box = (everyBox[n] ??= make("textarea"));
    box.rows = shows() === "search" ? 1 : model().inputs.length > 1 ? 2 : 5;
    return make("label", boxName(name, n), box);
  }));
}

async function start() {
  clear();
  const chosen = model()?.id;
  try {
    models = (await call("v1/models")).data;
  } catch (error) {
    byId("error").textContent = error.message;
    return;
  }
  byId("model").replaceChildren(...models.map((own) => make("option", `${own.id} (${own.shows === "search" ? "index" : own.task})`)));
  byId("model").selectedIndex = Math.max(0, models.findIndex((own) => own.id === chosen));
  byId("unlock").hidden = true;
  byId("model").hidden = byId("form").hidden = false;
  showModel();
  boxes()[0].focus();
}

function edited(event) {
  clear();
  // Not while an input method is still composing a word.
  if (shows() === "continuation" && !event.isComposing && texts()[0].trim()) typing = setTimeout(run, TYPING_PAUSE_MS);
}

function pressed(event) {
  // An Enter that confirms an input method's word is not ours. Safari marks it only by its code.
  if (event.key !== "Enter" || event.isComposing || event.keyCode === 229) return;
  if (event.ctrlKey || event.metaKey || shows() === "search") {
    event.preventDefault();
    run();
  }
}

byId("inputs").addEventListener("input", edited);
byId("inputs").addEventListener("compositionend", edited);
byId("inputs").addEventListener("keydown", pressed);
byId("model").addEventListener("change", showModel);
byId("stop").addEventListener("click", clear);
byId("form").addEventListener("submit", (event) => {
  event.preventDefault();
  run();
});
byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  key = byId("key").value.trim();
  start();
});
// The first click on a suggestion puts the caret in the box. A second must not take it away.
document.addEventListener("mousedown", (event) => {
  if (event.detail > 1 && document.activeElement === everyBox[0] && event.target !== everyBox[0]) event.preventDefault();
});
start();
