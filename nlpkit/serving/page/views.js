// Each kind of answer, as a list of elements.
// Texts reach the page only through append and textContent, so they are never read as HTML.

const MOST_LABELS = 10;
const SIMILARITY_NAMES = { dot: "dot product", euclidean: "negative Euclidean distance", manhattan: "negative Manhattan distance" };

// `name` is a tag, with an optional class: "p" or "p.note".
export function make(name, ...children) {
  const [tag, className] = name.split(".");
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));
const number = (score) => make("small.number", score.toFixed(3));
const count = (n) => n.toLocaleString("en");

// A note, if the model read only part of the texts. `part` is "first", "last" or, for a pair, "".
export function howMuchWasRead(read, texts, part, of = "") {
  if (read == null) return [];
  const portion = `${part && `the ${part} `}${count(read)}`, total = count([...texts.join("")].length);
  return [make("p.note", `The model read only ${portion} of the ${total} characters${of}.`)];
}

// Which items of each list are in their longest common subsequence. Each row of the usual table
// is one BigInt (Hyyrö, 2004), so texts of many thousand characters take a moment.
function inCommon(a, b) {
  const places = new Map(), all = (1n << BigInt(a.length)) - 1n, rows = [all];
  a.forEach((item, i) => places.set(item, (places.get(item) ?? 0n) | (1n << BigInt(i))));
  for (const item of b) {
    const row = rows.at(-1), matches = row & (places.get(item) ?? 0n);
    rows.push(((row + matches) | (row - matches)) & all);
  }
  const keptA = a.map(() => false), keptB = b.map(() => false);
  for (let i = a.length - 1, j = b.length - 1; i >= 0 && j >= 0; ) {
    if (a[i] === b[j]) keptA[i--] = keptB[j--] = true;
    else if ((rows[j + 1] >> BigInt(i)) & 1n) i--;
    else j--;
  }
  return [keptA, keptB];
}

function withChangesMarked(characters, kept, tag) {
  const line = make("p");
  for (let start = 0, end = 1; start < characters.length; end++) {
    if (kept[end] === kept[start]) continue;
    const run = characters.slice(start, end).join("");
    line.append(kept[start] ? run : make(tag, run));
    start = end;
  }
  return line;
}

export function differences(before, after) {
  if (before === after) return [make("small", "Nothing was changed."), make("p", after)];
  // An emoji of several code points is one character, which a mark must not split.
  const [a, b] = [before, after].map((text) => Array.from(new Intl.Segmenter().segment(text), (own) => own.segment));
  const [keptA, keptB] = inCommon(a, b);
  return [
    make("small", "Before"), withChangesMarked(a, keptA, "del"),
    make("small", "After"), withChangesMarked(b, keptB, "ins"),
  ];
}

export function spans(text, found) {
  if (!found.length) return [make("p", "Entities: none found.")];
  const characters = [...text], line = make("p");
  const overlapping = []; // These are marked in a further copy of the text.
  let at = 0;
  for (const span of found) {
    if (span.start < at) {
      overlapping.push(span);
      continue;
    }
    const mark = make("mark", characters.slice(span.start, span.end).join(""));
    mark.dataset.label = span.label;
    line.append(characters.slice(at, span.start).join(""), mark);
    at = span.end;
  }
  line.append(characters.slice(at).join(""));
  return [line, ...(overlapping.length ? spans(text, overlapping) : [])];
}

function scored([label, score]) {
  const meter = make("meter");
  meter.value = score;
  // A regression's score is no share of anything.
  return make("p.scored", make("span", label), score >= 0 && score <= 1 ? meter : make("span"), number(score));
}

// A value, or each of a list's: n-best texts, or several labels.
export function plain(value, ifEmpty) {
  const parts = [value].flat().map(asText).filter((text) => text.trim());
  return parts.length ? parts.map((text) => make("p", text)) : [make("small", ifEmpty)];
}

export const turn = ({ role, content }) => make(`div.${role}`, make("small", role === "user" ? "You" : "Model"), make("p", content));

export const fields = (entries) => make("dl", ...entries.flatMap(([name, value]) => [make("dt", name), make("dd", asText(value ?? ""))]));

// An output that is a dict has its value under "label" or its column's name, beside other fields.
// A single label needs no view of its own, as it is named beside its score.
export function withFields(output, column, view, isOneLabel) {
  if (output?.constructor !== Object) return view(output);
  const { ["label" in output ? "label" : column]: value, probabilities, score, logits, characters_read, ...others } = output;
  const ranked = Object.entries(probabilities ?? {}).sort((a, b) => b[1] - a[1]);
  if (!ranked.length && typeof score === "number") ranked.push([isOneLabel ? asText(value ?? "score") : "score", score]);
  return [
    ...(value === undefined || (isOneLabel && ranked.length) ? [] : view(value)),
    ...ranked.slice(0, MOST_LABELS).map(scored),
    ...(ranked.length > MOST_LABELS ? [make("small", `The likeliest of ${count(ranked.length)} labels.`)] : []),
    ...(Object.keys(others).length ? [fields(Object.entries(others))] : []),
  ];
}

export function hits(found) {
  return found.map(({ score, text, row, characters_read }) => {
    const others = Object.entries(row).filter(([, value]) => value !== text);
    const note = howMuchWasRead(characters_read, [text], "first", " of this row");
    return make("div.hit", number(score), make("p", text), fields(others), ...note);
  });
}

// A cosine's place between -1 and 1, beside the threshold's.
function scale(places) {
  const line = make("div.scale");
  line.ariaHidden = "true";
  for (const [name, value] of Object.entries(places)) {
    if (value === null) continue;
    const tick = line.appendChild(make(`span.${name}`, make("small", name)));
    tick.style.left = `${50 + 50 * Math.max(-1, Math.min(1, value))}%`;
  }
  return line;
}

export function comparison(score, { similarity, threshold }) {
  const name = SIMILARITY_NAMES[similarity] ?? similarity;
  const picture = similarity === "cosine" ? [scale({ threshold, cosine: score })] : [];
  if (threshold === null) {
    const advice = "This model has no threshold. The higher the number, the more alike the texts are.";
    return [make("p", make("strong", `The ${name} is ${score.toFixed(3)}. `), advice), ...picture];
  }
  let digits = 3; // Or as many as it takes to tell the two numbers apart.
  while (digits < 8 && score.toFixed(digits) === threshold.toFixed(digits)) digits++;
  const [verdict, side] = score > threshold ? ["Similar. ", "above"] : ["Dissimilar. ", "below"];
  const reason = `The ${name}, ${score.toFixed(digits)}, is ${side} this model's threshold of ${threshold.toFixed(digits)}.`;
  return [make("p", make("strong", verdict), reason), ...picture];
}
