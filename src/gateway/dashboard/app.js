const POLL_MS = 2000;
const PATIENCE_MS = 8000;
const RANGES = { "5 min": 300, "1 h": 3600, All: Infinity };

const $ = (id) => document.getElementById(id);
const saved = JSON.parse($("saved").textContent);
const charts = CHARTS.map((spec) => new Chart(spec, $("charts")));
const view = { data: null, at: null, range: saved ? "All" : "5 min", language: "Python" };

function authorization() {
  // Not URLSearchParams, which would turn a key's `+` into a space.
  const key = location.hash.match(/^#key=(.+)/)?.[1];
  if (!key) return {};
  try {
    return { Authorization: `Bearer ${decodeURIComponent(key)}` };
  } catch {
    return { Authorization: `Bearer ${key}` };
  }
}

// These two leave alone what has not changed, so that a selection outlives a poll.

function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

function fill(node, children) {
  const same = (child, i) => child.isEqualNode(node.children[i]);
  if (children.length !== node.children.length || !children.every(same)) node.replaceChildren(...children);
}

/** Makes a change, and keeps the end in view unless the reader has scrolled away from it. */
function following(node, change) {
  const atEnd = node.scrollHeight - node.scrollTop - node.clientHeight < 24;
  change();
  if (atEnd) node.scrollTop = node.scrollHeight;
}

function notice(id, text) {
  setText($(id), text);
  $(id).hidden = !text;
}

function picker(id, names, setting, changed) {
  const buttons = names.map((name) => el("button", "", name));
  const mark = () => buttons.forEach((button, i) => button.setAttribute("aria-pressed", names[i] === view[setting]));
  buttons.forEach((button, i) => button.addEventListener("click", () => {
    view[setting] = names[i];
    mark();
    if (view.data) changed();
  }));
  mark();
  $(id).append(...buttons);
}

function showHeader(status) {
  const ended = status.state === "ended";
  document.title = `${status.name} · ${saved ? "report" : status.state} · llmjob`;
  setText($("name"), status.name);
  setText($("detail"), status.detail);
  setText($("state"), ended && status.end_reason ? `ended: ${status.end_reason}` : status.state);
  $("state").dataset.state = status.end_reason === "failed" ? "failed" : status.state;
  const end = seconds(status.ends_at);
  const time = ended
    ? ["Ended", clock(seconds(status.history.at(-1)?.at) ?? end, "day")]
    : saved ? ["Due to end", clock(end, "day")] : ["Time left", duration(end && end - view.at)];
  const facts = [["Target", status.target], ["URL", status.url], time];
  fill($("facts"), facts.map(([name, value]) => el("div", "", el("dt", "", name), el("dd", "", value || UNKNOWN))));
  fill($("warnings"), status.warnings.map((warning) => el("p", "notice", warning)));
}

const sum = (values) => (values.length && values.every(known) ? values.reduce((a, b) => a + b) : null);

/** Output tokens per second since `from`. Samples are unevenly spaced, so each counts for the time that it covers. */
function tokenRate(history, from) {
  const lines = seriesOf(history, "tokens_out");
  let [tokens, covered] = [0, 0];
  history.times.forEach((time, i) => {
    const rate = sum(lines.map(({ values }) => values[i]).filter(known));
    if (time < from || rate === null) return;
    const length = i ? time - history.times[i - 1] : 1;
    tokens += rate * length;
    covered += length;
  });
  return covered ? tokens / covered : null;
}

function showFigures({ status, history }) {
  const total = (name) => sum(status.models.map((model) => model.counts?.[name]));
  const timed = status.models.map((model) => model.counts).filter((counts) => known(counts?.first_token_seconds));
  const weight = (counts) => counts.requests || 1;
  const firstToken = timed.length ? sum(timed.map((c) => c.first_token_seconds * weight(c))) / sum(timed.map(weight))
    : null;
  const gpus = status.gpu_hours > 0 || status.jobs.some((job) => job.gpus > 0);
  const nodeHours = known(status.node_hours) ? number(status.node_hours, "node-hours") : "node-hours unknown";
  const charge = `charge ${number(status.charge)}`;
  const rate = tokenRate(history, saved ? 0 : history.times.at(-1) - 10);
  const figures = [
    gpus
      ? ["Cost", number(status.gpu_hours), "GPU-hours", `${nodeHours} · ${charge}`]
      : ["Cost", number(status.node_hours), "node-hours", charge],
    [saved ? "Mean output" : "Output", number(rate), "tokens/s", `${number(total("tokens_out"))} in all`],
    ["Requests", number(total("requests")), "",
      `${number(total("errors"))} failed · ${number(total("recoveries"))} recovered`],
    ["First token", quantity(firstToken, "s"), "", "mean over all requests"],
    gpus && ["GPU idle share", number(known(status.idle_share) ? status.idle_share * 100 : null, "%"), "",
      "of the time held"],
  ];
  fill($("figures"), figures.filter(Boolean).map(([name, value, unit, note]) => {
    const figure = el("strong", "", value, el("span", "muted", value === UNKNOWN ? "" : ` ${unit}`));
    return el("div", "card", el("p", "muted", name), figure, el("small", "", note));
  }));
}

function showCharts() {
  for (const chart of charts) chart.load(view.data.history);
  $("activity").hidden = charts.every((chart) => chart.card.hidden);
  for (const chart of charts) chart.draw(RANGES[view.range]);
}

function table(id, headings, rows) {
  const row = (tag, cells) => el("tr", "", ...cells.map((cell) => el(tag, "", cell ?? UNKNOWN)));
  $(id).closest("section").hidden = !rows.length;
  fill($(id), [el("thead", "", row("th", headings)), el("tbody", "", ...rows.map((cells) => row("td", cells)))]);
}

function meter(value, limit, text) {
  if (!known(value) || !limit) return text;
  return el("span", "", el("span", "meter", styled(el("i"), { width: `${(100 * value) / limit}%` })), text);
}

function showTables(status) {
  const nodes = status.jobs.flatMap((job) =>
    (job.usage?.nodes ?? (job.usage ? [job.usage] : [])).map((usage) => ({ job, usage })));
  const gpuRow = (job, node, gpu) => [
    `${number(gpu.index)} · ${gpu.name ?? UNKNOWN}`,
    [job.id?.split(";")[0], node].filter(Boolean).join(" on "),
    meter(gpu.utilisation, 100, number(gpu.utilisation, "%")),
    meter(gpu.memory_used, gpu.memory_total, `${quantity(gpu.memory_used, "B")} of ${quantity(gpu.memory_total, "B")}`),
    quantity(gpu.memory_ours, "B"),
    number(gpu.power, "W"),
    number(gpu.temperature, "°C"),
  ];
  table("gpus", ["GPU", "Job", "Use", "Memory", "Held by this job", "Power", "Temperature"],
    nodes.flatMap(({ job, usage }) => (usage.gpus ?? []).map((gpu) => gpuRow(job, usage.node, gpu))));
  const nodeRow = ({ job, usage }) => [
    usage.node,
    job.id?.split(";")[0],
    number(usage.cpu, "cores"),
    meter(usage.memory, usage.memory_limit, quantity(usage.memory, "B")),
    quantity(usage.disk, "B"),
  ];
  table("nodes", ["Node", "Job", "CPU", "Memory", "Disk"], nodes.filter(({ usage }) => usage.node).map(nodeRow));
  const modelRow = ({ name, engine, engine_version, context, replicas, counts }) => [
    name,
    engine && `${engine} ${engine_version ?? ""}`,
    number(context),
    number(replicas),
    ...["requests", "errors", "tokens_in", "tokens_out"].map((count) => number(counts?.[count])),
  ];
  table("models", ["Model", "Engine", "Context", "Replicas", "Requests", "Errors", "Tokens in", "Tokens out"],
    status.models.map(modelRow));
}

function showPast({ status, log }) {
  $("jobs").closest("section").hidden = !status.jobs.length;
  fill($("jobs"), timeline(status.jobs, view.at));
  fill($("history"), [...status.history].reverse().map(({ at, state, detail }) => {
    const badge = el("span", "badge", state);
    badge.dataset.state = state;
    return el("li", "", el("time", "", clock(seconds(at), "day")), badge, el("p", "", detail));
  }));
  following($("log"), () => setText($("log"), log ?? ""));
}

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

// The key is never written out, as this page gets shown on shared screens.
const SNIPPETS = {
  Python: (url, model, keyed) => [
    "from openai import OpenAI",
    "",
    keyed ? `client = OpenAI(base_url=${JSON.stringify(url)})  # reads OPENAI_API_KEY`
      : `client = OpenAI(base_url=${JSON.stringify(url)}, api_key="none")`,
    "reply = client.chat.completions.create(",
    `    model=${JSON.stringify(model)},`,
    '    messages=[{"role": "user", "content": "Hello"}],',
    ")",
    "print(reply.choices[0].message.content)",
  ],
  curl: (url, model, keyed) => [
    `curl ${quoted(`${url}/chat/completions`)} \\`,
    ...(keyed ? ['  -H "Authorization: Bearer $OPENAI_API_KEY" \\'] : []),
    "  -H 'Content-Type: application/json' \\",
    `  -d ${quoted(JSON.stringify({ model, messages: [{ role: "user", content: "Hello" }] }))}`,
  ],
  Shell: (url, _model, keyed) => [
    `export OPENAI_BASE_URL=${quoted(url)}`,
    `export OPENAI_API_KEY=${keyed ? "YOUR_KEY" : "none"}`,
  ],
};

function showSnippet() {
  const url = view.data.status.url.replace(/\/$/, "");
  const keyed = "Authorization" in authorization();
  setText($("snippet"), SNIPPETS[view.language](url, $("model").value, keyed).join("\n"));
}

async function copySnippet() {
  try {
    await navigator.clipboard.writeText($("snippet").textContent);
    setText($("copy"), "Copied");
  } catch {
    // There is no clipboard on plain HTTP, except on localhost.
    getSelection().selectAllChildren($("snippet"));
    setText($("copy"), "Selected");
  }
  setTimeout(() => setText($("copy"), "Copy"), 1500);
}

function show(data, at) {
  Object.assign(view, { data, at });
  showHeader(data.status);
  showFigures(data);
  showCharts();
  showTables(data.status);
  showPast(data);
  if (saved) return;
  const chosen = $("model").value;
  fill($("model"), data.status.models.map(({ name }) => new Option(name, name)));
  if (chosen !== $("model").value && data.status.models.some(({ name }) => name === chosen)) $("model").value = chosen;
  showSnippet();
}

async function poll() {
  let problem = "The endpoint does not answer.";
  let data = null;
  try {
    const signal = AbortSignal.timeout(PATIENCE_MS);
    const response = await fetch("/dashboard.json", { headers: authorization(), cache: "no-store", signal });
    if (response.ok) data = await response.json();
    else if (response.status === 401) problem = "The endpoint wants its key: end this page's address with #key=KEY.";
  } catch {
    // Said below, and the next poll tries again.
  }
  setTimeout(poll, POLL_MS);
  document.body.classList.toggle("stale", !data);
  notice("offline", data ? "" : problem + (view.data ? ` Showing data from ${clock(view.at, "second")}.` : ""));
  if (data) show(data, Date.now() / 1000);
}

// The chat box.

const chat = { messages: [], controller: null };
const errorText = (error) => error?.message ?? (typeof error === "string" ? error : JSON.stringify(error));

/** The JSON events of a stream. A read may end anywhere, even inside a character. */
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let done = false; !done; ) {
    const read = await reader.read();
    done = read.done;
    const lines = (rest + (done ? "\n" : read.value)).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((text) => text.startsWith("data:"))) {
      const payload = line.slice(5).trim();
      if (payload === "[DONE]") return;
      if (payload) yield JSON.parse(payload);
    }
  }
  throw new Error("The answer was cut short.");
}

async function complete(messages, signal, onDelta) {
  const response = await fetch("/v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json", ...authorization() },
    body: JSON.stringify({ model: $("model").value, messages, stream: true }),
    signal,
  });
  if (!response.ok) {
    const body = await response.json().catch(() => null);
    throw new Error(body?.error ? errorText(body.error) : `The endpoint answered with status ${response.status}.`);
  }
  for await (const event of events(response)) {
    if (event.error) throw new Error(errorText(event.error));
    onDelta(event.choices?.[0]?.delta ?? {});
  }
}

async function ask(event) {
  event.preventDefault();
  const content = $("prompt").value.trim();
  if (!content || chat.controller) return;
  const [box, past, question] = [$("messages"), chat.messages, { role: "user", content }];
  const [thought, reply] = [el("p", "thought"), el("p", "assistant", "…")];
  const { signal } = setBusy(new AbortController());
  $("prompt").value = "";
  box.append(el("p", "user", content), thought, reply);
  box.scrollTop = box.scrollHeight;
  let answer = "";
  try {
    await complete([...past, question], signal, (delta) => following(box, () => {
      thought.textContent += delta.reasoning_content ?? delta.reasoning ?? "";
      answer += delta.content ?? "";
      if (answer) reply.textContent = answer;
    }));
  } catch (error) {
    if (!signal.aborted) following(box, () => box.append(el("p", "notice bad", error.message)));
  }
  // Chat templates want the roles to alternate, so an unanswered question is forgotten.
  if (answer) past.push(question, { role: "assistant", content: answer });
  else reply.remove();
  setBusy(null);
}

function setBusy(controller) {
  $("send").hidden = Boolean(controller);
  $("stop").hidden = !controller;
  chat.controller = controller;
  return controller;
}

function clearChat() {
  chat.controller?.abort();
  chat.messages = [];
  $("messages").replaceChildren();
}

picker("ranges", Object.keys(RANGES), "range", showCharts);
addEventListener("resize", () => view.data && showCharts());
if (saved) {
  const { status, history } = saved;
  const stamps = [...status.history.map(({ at }) => at), ...status.jobs.map((job) => job.submitted_at)];
  const at = Math.max(0, history.times.at(-1) ?? 0, ...stamps.map(seconds)) || null;
  $("use").remove();
  notice("report", `This is a saved report${at ? `, with data up to ${clock(at, "full")}` : ""}. It does not update.`);
  show(saved, at);
} else {
  picker("languages", Object.keys(SNIPPETS), "language", showSnippet);
  $("model").addEventListener("change", showSnippet);
  $("copy").addEventListener("click", copySnippet);
  $("ask").addEventListener("submit", ask);
  $("stop").addEventListener("click", () => chat.controller?.abort());
  $("clear").addEventListener("click", clearChat);
  poll();
}
