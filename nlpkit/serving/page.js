"use strict";
// Texts reach the page only through append and textContent, so they are never read as HTML.

const byId = (id) => document.getElementById(id);
const boxes = () => [...byId("inputs").querySelectorAll("textarea")];
const WORDING = {
  continuation: ["Suggest", "Type, then click a continuation to go on."],
  rewrite: ["Restore", "What changed is marked."],
  spans: ["Tag", "The spans found are marked."],
  search: ["Search", "The nearest rows come first."],
  similarity: ["Compare", "The cosine of the two texts' vectors."],
};
const MOST_DIFF_CELLS = 4e6;
let models = [], latest = 0, typing;
const model = () => models[byId("model").selectedIndex];

function make(tag, ...children) {
  const element = document.createElement(tag);
  element.append(...children);
  return element;
}

async function call(path, body) {
  const headers = { "Content-Type": "application/json" };
  if (byId("key").value) headers.Authorization = `Bearer ${byId("key").value}`;
  const options = body && { method: "POST", body: JSON.stringify({ model: model().id, ...body }) };
  const response = await fetch(path, { headers, ...options });
  const answer = await response.json();
  if (response.status === 401) byId("unlock").hidden = false;
  if (!response.ok) throw new Error(response.status === 401 ? "Enter the API key." : answer.error.message);
  return answer;
}

// Both texts, with whatever is outside their longest common subsequence marked.
function differences(before, after) {
  const a = [...before], b = [...after], width = b.length + 1;
  if (a.length * b.length > MOST_DIFF_CELLS) return [make("p", after)];
  const common = new Uint16Array((a.length + 1) * width);
  for (let i = a.length - 1; i >= 0; i--)
    for (let j = b.length - 1; j >= 0; j--) {
      const at = i * width + j;
      common[at] = a[i] === b[j] ? common[at + width + 1] + 1 : Math.max(common[at + width], common[at + 1]);
    }
  const old = make("p"), restored = make("p");
  for (let i = 0, j = 0; i < a.length || j < b.length; ) {
    if (a[i] === b[j]) old.append(a[i++]), restored.append(b[j++]);
    else if (j === b.length || (i < a.length && common[(i + 1) * width + j] >= common[i * width + j + 1]))
      old.append(make("del", a[i++]));
    else restored.append(make("ins", b[j++]));
  }
  return [make("small", "before"), old, make("small", "after"), restored];
}

function marked(text, spans) {
  const characters = [...text], line = make("p");
  let at = 0;
  for (const span of spans) {
    const mark = make("mark", characters.slice(span.start, span.end).join(""));
    mark.dataset.label = span.label;
    line.append(characters.slice(at, span.start).join(""), mark);
    at = span.end;
  }
  line.append(characters.slice(at).join(""));
  return [line];
}

function scored(text, score) {
  const meter = make("meter");
  meter.value = score;
  return make("p", meter, make("small", `${score.toFixed(3)}  `), text);
}

function labelled(output) {
  if (output.probabilities)
    return Object.entries(output.probabilities).sort((a, b) => b[1] - a[1]).slice(0, 10).map((entry) => scored(...entry));
  if (typeof output.score === "number") return [scored(output.label ?? "", output.score)];
  return [output].flat().map((part) => make("p", typeof part === "string" ? part : JSON.stringify(part)));
}

function suggestion(text) {
  const button = make("button", text);
  button.onclick = () => {
    boxes()[0].value += text;
    boxes()[0].focus();
    run();
  };
  return button;
}

async function answer(texts) {
  const shows = model().shows;
  if (shows === "search")
    return (await call("search", { query: texts[0] })).results[0].map((hit) => scored(hit.text, hit.score));
  if (shows === "similarity") {
    const [u, v] = (await call("v1/embeddings", { input: texts })).data.map((item) => item.embedding);
    const dot = (x, y) => x.reduce((sum, value, n) => sum + value * y[n], 0);
    return [scored("cosine", dot(u, v) / Math.sqrt(dot(u, u) * dot(v, v)))];
  }
  const sampling = shows === "continuation" && { n: 4, max_tokens: 16, seed: latest };
  const [output] = (await call("predict", { inputs: [texts], ...sampling })).outputs;
  if (sampling) return output.filter(Boolean).map(suggestion);
  if (shows === "rewrite") return differences(texts[0], [output].flat()[0]);
  return shows === "spans" ? marked(texts[0], output) : labelled(output);
}

async function run() {
  clearTimeout(typing);
  const mine = ++latest, texts = boxes().map((box) => box.value);
  byId("result").ariaBusy = "true";
  let shown = [], failure = "";
  try {
    if (texts.every(Boolean)) shown = await answer(texts);
  } catch (error) {
    failure = error.message;
  }
  if (mine !== latest) return;
  byId("error").textContent = failure;
  byId("result").replaceChildren(...shown);
  byId("result").ariaBusy = "false";
}

function showModel() {
  latest++;
  const [action, hint] = WORDING[model().shows] ?? ["Run", ""];
  byId("go").textContent = action;
  byId("hint").textContent = hint;
  byId("result").replaceChildren();
  byId("inputs").replaceChildren(...model().inputs.map((name) => {
    const box = make("textarea");
    box.rows = model().shows === "search" ? 1 : 5;
    return make("label", name, box);
  }));
  boxes()[0].focus();
}

async function start() {
  try {
    models = (await call("v1/models")).data;
  } catch (error) {
    byId("error").textContent = error.message;
    return;
  }
  byId("error").textContent = "";
  byId("model").replaceChildren(...models.map((own) => make("option", `${own.id} (${own.task})`)));
  byId("unlock").hidden = true;
  byId("model").hidden = byId("form").hidden = false;
  showModel();
}

byId("model").onchange = showModel;
byId("form").onsubmit = (event) => (event.preventDefault(), run());
byId("unlock").onsubmit = (event) => (event.preventDefault(), start());
byId("inputs").oninput = (event) => {
  clearTimeout(typing);
  // Not while an input method is still composing a word.
  if (model().shows === "continuation" && !event.isComposing) typing = setTimeout(run, 600);
};
byId("inputs").addEventListener("compositionend", byId("inputs").oninput);
byId("inputs").onkeydown = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && run();
start();
