// Requests to the server, whose answer is JSON or a stream of events.

const failure = (message, status) => Object.assign(new Error(message), { status });

// Each event before the last has a piece of text. The last is the answer, or an error.
async function lastEvent(response, onText) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = "", read; !(read = await reader.read()).done; ) {
    const events = (unread + read.value).split("\n\n");
    unread = events.pop();
    for (const event of events) {
      const data = JSON.parse(event.slice("data: ".length));
      if (!("text" in data)) return data;
      onText(data.text);
    }
  }
}

export async function request(path, body, key, signal, onText) {
  const headers = { "Content-Type": "application/json" };
  // A header holds bytes, and the server's key is in UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const options = body && { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(path, { headers, signal, ...options }).catch(() => {
    throw failure("The server can't be reached. Check that nlpkit serve is still running, then try again.");
  });
  const streams = response.headers.get("Content-Type")?.startsWith("text/event-stream");
  const answer = await (streams ? lastEvent(response, (text) => signal.aborted || onText(text)) : response.json()).catch(() => null);
  if (response.ok && answer && !answer.error) return answer;
  const unread = streams ? "The answer broke off." : `The server's answer can't be read (HTTP ${response.status}).`;
  throw failure(answer?.error?.message ?? `${unread} Try again.`, response.status);
}
