// The page's behaviour: its forms, its keys and its requests.

import { request } from "./requests.js";
import { comparison, differences, fields, hits, howMuchWasRead, make, plain, spans, turn, withFields } from "./views.js";

const WORDING = {
  chat: ["Send", ""],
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
const SHORTCUTS = { search: "or press Enter", chat: "or press Enter. Shift+Enter starts a new line" };
const TYPING_PAUSE_MS = 600, SLOW_SECONDS = 3, NEAR_THE_END_PX = 60;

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
// Each chat model's messages, by its name.
const conversations = new Map();
const model = () => models[byId("model").selectedIndex];
const boxes = () => everyBox.slice(0, model().inputs.length);
const texts = () => boxes().map((box) => box.value);
const shows = () => (model().shows === "label" && model().threshold != null ? "similarity" : model().shows);
const conversation = () => conversations.get(model().id) ?? [];

async function call(path, body, signal, onText) {
  try {
    return await request(path, body && { model: model().id, ...body }, key, signal, onText);
  } catch (error) {
    if (error.status !== 401) throw error;
    byId("unlock").hidden = false;
    byId("key").focus();
    byId("key").select();
    throw new Error(key ? "That API key is wrong. Enter it again." : "This server needs an API key.");
  }
}

// Gives the function that adds the model's text to `line`. The page follows it, unless scrolled up.
function writingInto(line) {
  return (text) => {
    const follows = innerHeight + scrollY >= document.documentElement.scrollHeight - NEAR_THE_END_PX;
    if (!line.isConnected) byId("result").replaceChildren(line);
    line.append(text);
    byId("stop").hidden = false;
    if (follows) scrollTo(0, document.documentElement.scrollHeight);
  };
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
  const line = make("p"), streaming = shows() === "text" && model().generates && { stream: true };
  const reply = await call("predict", { inputs: [texts], ...sampling, ...streaming }, signal, writingInto(line));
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

// The server drops a request that is aborted. The text that has come so far stays.
function stop() {
  clearTimeout(typing);
  pending.abort();
  byId("result").ariaBusy = byId("conversation").ariaBusy = "false";
  byId("status").textContent = "";
  byId("stop").hidden = true;
}

function clear() {
  stop();
  byId("result").replaceChildren();
  byId("error").textContent = "";
}

function showWaiting(signal) {
  const started = Date.now();
  byId("result").ariaBusy = byId("conversation").ariaBusy = "true";
  byId("status").textContent = "Working…";
  const ticking = setInterval(() => {
    const seconds = Math.round((Date.now() - started) / 1000);
    if (seconds < SLOW_SECONDS) return;
    byId("status").textContent = `Still working, after ${seconds} seconds…`;
    byId("stop").hidden = false;
  }, 1000);
  signal.onabort = () => clearInterval(ticking);
}

function showConversation() {
  const messages = shows() === "chat" ? conversation() : [];
  byId("conversation").replaceChildren(...messages.map(turn));
  byId("restart").hidden = !messages.length;
}

// A message that gets no answer goes back into the box. An answer that is stopped is kept as it is.
async function converse(signal) {
  const [box] = boxes(), { id } = model(), earlier = conversation();
  const asked = { role: "user", content: box.value }, said = { role: "assistant", content: "" };
  const takeBack = () => {
    if (said.content) return;
    conversations.set(id, earlier);
    box.value ||= asked.content;
    showConversation();
  };
  conversations.set(id, [...earlier, asked, said]);
  box.value = "";
  box.focus();
  showConversation();
  scrollTo(0, document.documentElement.scrollHeight);
  const line = byId("conversation").lastChild.lastChild, write = writingInto(line);
  signal.addEventListener("abort", takeBack);
  const reply = await call("predict", { inputs: [[...earlier, asked]], stream: true }, signal, (text) => {
    said.content += text;
    write(text);
  });
  line.textContent = said.content = [reply.outputs[0]].flat()[0];
  if (!said.content) return [make("small", "The model's answer is empty.")];
  const all = [...earlier, asked].map(({ content }) => content);
  return howMuchWasRead(reply.characters_read?.[0], all, "", " of this conversation");
}

async function run() {
  if (shows() === "chat" && byId("conversation").ariaBusy === "true") return;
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
    shown = await (shows() === "chat" ? converse(signal) : answer(texts(), signal));
  } catch (error) {
    failure = error.message;
  }
  if (signal.aborted) return;
  clear();
  byId("error").textContent = failure;
  byId("result").replaceChildren(...shown);
}

function boxName(name, n) {
  if (shows() === "chat") return "Message";
  if (model().inputs.includes("text_b")) return ["First text", "Second text"][n] ?? name;
  return name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");
}

function showModel() {
  clear();
  [byId("go").textContent, byId("hint").textContent] = WORDING[shows()] ?? ["Run", ""];
  byId("unfinished").hidden = !model().unfinished;
  byId("shortcut").textContent = SHORTCUTS[shows()] ?? "or press Ctrl+Enter";
  showConversation();
  byId("inputs").replaceChildren(...model().inputs.map((name, n) => {
    const box = (everyBox[n] ??= make("textarea"));
    box.rows = shows() === "search" ? 1 : shows() === "chat" || model().inputs.length > 1 ? 2 : 5;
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
  if (shows() === "chat") return; // The next message may be typed while an answer comes.
  clear();
  // Not while an input method is still composing a word.
  if (shows() === "continuation" && !event.isComposing && texts()[0].trim()) typing = setTimeout(run, TYPING_PAUSE_MS);
}

function pressed(event) {
  // An Enter that confirms an input method's word is not ours. Safari marks it only by its code.
  if (event.key !== "Enter" || event.isComposing || event.keyCode === 229) return;
  if (event.ctrlKey || event.metaKey || shows() === "search" || (shows() === "chat" && !event.shiftKey)) {
    event.preventDefault();
    run();
  }
}

byId("inputs").addEventListener("input", edited);
byId("inputs").addEventListener("compositionend", edited);
byId("inputs").addEventListener("keydown", pressed);
byId("model").addEventListener("change", showModel);
byId("stop").addEventListener("click", stop);
byId("restart").addEventListener("click", () => {
  clear();
  conversations.delete(model().id);
  showConversation();
  boxes()[0].focus();
});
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
