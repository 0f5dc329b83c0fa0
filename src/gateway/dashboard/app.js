const RETRY_MS = 2000;
const TIMEOUT_MS = 10000;
const LOG_LINES_KEPT = 2000;
const RANGES = { "5 min": 300, "1 h": 3600, All: Infinity };

const $ = (id) => document.getElementById(id);
const saved = JSON.parse($("saved").textContent);
const charts = CHARTS.map((spec) => new Chart(spec, $("charts")));
const view = {
  data: null,
  /** By the endpoint's clock, in seconds. */
  at: null,
  /** By the browser's, in milliseconds. */
  heardAt: null,
  range: saved ? "All" : "5 min",
  language: "Python",
  isReachable: false,
  /** Whether the endpoint has said that it has ended. */
  hasEnded: false,
  lastLogOffset: -1,
};

function authorization() {
  // Not URLSearchParams, which would turn a key's `+` into a space.
  const key = location.hash.match(/^#key=(.+)/)?.[1];
  if (!key) return {};
  try {
    return { "x-api-key": decodeURIComponent(key) };
  } catch {
    return { "x-api-key": key };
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
  change(atEnd);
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

function showState(name, state, text = state) {
  document.title = `${name} · ${saved ? "report" : state} · llmjob`;
  setText($("state"), text);
  $("state").dataset.state = state;
}

function showHeader({ status, person, error }) {
  const ended = status.state === "ended";
  notice("failure", error ? [error.text, error.hint && `Hint: ${error.hint}`].filter(Boolean).join("\n") : "");
  setText($("name"), status.name);
  setText($("detail"), person ? `You see what the key of ${person} has used.` : status.detail);
  const state = status.end_reason === "failed" ? "failed" : status.state;
  showState(status.name, state, ended && status.end_reason ? `ended: ${status.end_reason}` : status.state);
  const end = seconds(status.ends_at);
  const time = ended
    ? ["Ended", clock(seconds(status.history.at(-1)?.at) ?? end, "day")]
    : saved || !view.isReachable ? ["Due to end", clock(end, "day")] : ["Time left", duration(end && end - view.at)];
  const running = status.jobs.filter((job) => job.state === "running");
  const nodes = [...new Set((running.length || !ended ? running : status.jobs.slice(-1)).flatMap((job) => job.nodes))];
  const facts = [
    !person && ["Target", status.target],
    !person && [nodes.length > 1 ? "Nodes" : "Node", shortList(nodes) || "none now"],
    ["URL", saved ? status.url : baseUrl()],
    time,
    ["Times are in", zone.name],
  ].filter(Boolean);
  fill($("facts"), facts.map(([name, value]) => el("div", "", el("dt", "", name), el("dd", "", value || UNKNOWN))));
  fill($("warnings"), status.warnings.map((warning) => el("p", "notice", warning)));
}

const shortList = (names) => (names.length > 4 ? `${names.slice(0, 3).join(", ")} and ${names.length - 3} more` : names.join(", "));

/** The page's own address is the one that works here, also through a forwarded port. */
const baseUrl = () => `${location.origin}/v1`;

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

function showFigures({ status, history, person, totals }) {
  const total = (name) => totals[name];
  const timed = status.models.map((model) => model.counts).filter((counts) => known(counts?.first_token_seconds));
  const weight = (counts) => counts.requests || 1;
  const firstToken = timed.length ? sum(timed.map((c) => c.first_token_seconds * weight(c))) / sum(timed.map(weight))
    : null;
  const gpus = status.gpu_hours > 0 || status.jobs.some((job) => job.gpus > 0);
  const nodeHours = known(status.node_hours) ? number(status.node_hours, "node-hours") : "node-hours unknown";
  const charge = `charge ${number(status.charge)}`;
  const rate = tokenRate(history, saved ? 0 : history.times.at(-1) - 10);
  const requests = ["Requests", number(total("requests")), "",
    `${number(total("errors"))} failed · ${number(total("recoveries"))} recovered`];
  const ofKey = [
    requests,
    ["Input", number(total("tokens_in")), "tokens", "in all"],
    ["Output", number(total("tokens_out")), "tokens", "in all"],
  ];
  const figures = person ? ofKey : [
    gpus
      ? ["Cost", number(status.gpu_hours), "GPU-hours", `${nodeHours} · ${charge}`]
      : ["Cost", number(status.node_hours), "node-hours", charge],
    [saved ? "Mean output" : "Output", number(rate), "tokens/s", `${number(total("tokens_out"))} in all`],
    requests,
    ["First token", quantity(firstToken, "s"), "", "mean over all streams"],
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
  const cell = (tag, content, i) => {
    const node = el(tag, "", content ?? UNKNOWN);
    // On a phone each row is a card, whose cells bring their own headings.
    node.dataset.heading = headings[i];
    return node;
  };
  const row = (tag, cells) => el("tr", "", ...cells.map((content, i) => cell(tag, content, i)));
  $(id).closest("section").hidden = !rows.length;
  fill($(id), [el("thead", "", row("th", headings)), el("tbody", "", ...rows.map((cells) => row("td", cells)))]);
}

function meter(value, limit, text) {
  if (!known(value) || !limit) return text;
  return el("span", "", el("span", "meter", styled(el("i"), { width: `${(100 * value) / limit}%` })), text);
}

function showTables({ status, person }) {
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
  const batchRow = ({ name, done, failed, left, seconds_left, tokens_saved }) => [
    name,
    meter(done + failed, done + failed + left, number(done)),
    number(failed),
    number(left),
    left ? (known(seconds_left) ? duration(seconds_left) : UNKNOWN) : "finished",
    number(tokens_saved),
  ];
  table("batches", ["Batch", "Done", "Failed", "Left", "Time to go", "Tokens saved"], (status.batches ?? []).map(batchRow));
  const modelRow = ({ name, engine, engine_version, context, replicas, counts }) => [
    name,
    engine && `${engine} ${engine_version ?? ""}`,
    number(context),
    number(replicas),
    ...(person ? [] : traffic(counts)),
  ];
  table("models", ["Model", "Engine", "Context", "Replicas", ...(person ? [] : TRAFFIC)], status.models.map(modelRow));
  const keyRow = ({ name, removed, max_in_flight, counts }) => [
    removed ? `${name} (removed)` : name,
    number(counts.in_flight) + (max_in_flight ? ` of ${max_in_flight}` : ""),
    number(counts.queued),
    ...traffic(counts),
  ];
  const keys = person || status.keys?.length > 1 ? status.keys : [];
  table("keys", ["Key", "In flight", "Queued", ...TRAFFIC], keys.map(keyRow));
}

const TRAFFIC = ["Requests", "Errors", "Tokens in", "Tokens out"];
const traffic = (counts) => ["requests", "errors", "tokens_in", "tokens_out"].map((name) => number(counts?.[name]));

/** The agent writes its times in UTC. */
const inOurZone = (log) => log.replace(/^llmjob (\d{4}-[\d-]+T[\d:]+Z):/gm, (_, at) => `llmjob ${clock(seconds(at), "logged")}:`);

/** Lines are only added at the end, so those that are being read stay where they are. */
function showLog(log, offsets) {
  const box = $("log");
  if (!offsets) return setText(box, log);
  // A log that has grown too long starts again in a new file.
  if (offsets.at(-1) < view.lastLogOffset) view.lastLogOffset = -1;
  const hasGap = view.lastLogOffset >= 0 && offsets[0] > view.lastLogOffset;
  const lines = log.split("\n").filter((_, i) => offsets[i] > view.lastLogOffset);
  view.lastLogOffset = offsets.at(-1) ?? view.lastLogOffset;
  following(box, (atEnd) => {
    box.append(...[...(hasGap ? ["…"] : []), ...lines].map((line) => `${line}\n`));
    while (atEnd && box.childNodes.length > LOG_LINES_KEPT) box.firstChild.remove();
  });
}

function showPast({ status, log, log_offsets, person }) {
  $("past").hidden = Boolean(person);
  $("jobs").closest("section").hidden = !status.jobs.length;
  const { rows, axis } = timeline(status.jobs, view.at);
  fill($("jobs"), rows);
  fill($("axis"), axis);
  fill($("history"), [...status.history].reverse().map(({ at, state, detail }) => {
    const badge = el("span", "badge", state);
    badge.dataset.state = state;
    return el("li", "", el("time", "", clock(seconds(at), "day")), badge, el("p", "", detail));
  }));
  showLog(inOurZone(log ?? ""), log_offsets);
}

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** For each task: its route, a request's fields, and how the Python SDK sends them and reads the reply. */
const EXAMPLES = {
  chat: {
    route: "chat/completions",
    fields: { messages: [{ role: "user", content: "Hello" }] },
    call: "chat.completions.create",
    reply: "reply.choices[0].message.content",
  },
  completion: {
    route: "completions",
    fields: { prompt: "Once upon a time", max_tokens: 32 },
    call: "completions.create",
    reply: "reply.choices[0].text",
  },
  embedding: {
    route: "embeddings",
    fields: { input: ["Hello"] },
    call: "embeddings.create",
    reply: "reply.data[0].embedding[:4]",
  },
  reranking: {
    route: "rerank",
    fields: { query: "A fruit", documents: ["Apple", "Chair"] },
    reply: 'reply["results"]',
  },
  transcription: {
    route: "audio/transcriptions",
    fields: {},
    upload: "speech.wav",
    call: "audio.transcriptions.create",
    reply: "reply.text",
  },
};

function pythonCall({ route, call, upload }, body) {
  if (!call) return [`reply = client.post("/${route}", cast_to=object, body=${JSON.stringify(body)})`];
  const fields = Object.entries(body).map(([name, value]) => `    ${name}=${JSON.stringify(value)},`);
  return [`reply = client.${call}(`, ...fields, ...(upload ? [`    file=open("${upload}", "rb"),`] : []), ")"];
}

function curlBody({ upload }, body) {
  if (upload) return [`  --form-string ${quoted(`model=${body.model}`)} -F file=@${upload}`];
  return ["  -H 'Content-Type: application/json' \\", `  -d ${quoted(JSON.stringify(body))}`];
}

// The key is never written out, as this page gets shown on shared screens.
const SNIPPETS = {
  Python: (url, example, body, keyed) => [
    "from openai import OpenAI",
    "",
    keyed ? `client = OpenAI(base_url=${JSON.stringify(url)})  # reads OPENAI_API_KEY`
      : `client = OpenAI(base_url=${JSON.stringify(url)}, api_key="none")`,
    ...pythonCall(example, body),
    `print(${example.reply})`,
  ],
  curl: (url, example, body, keyed) => [
    `curl ${quoted(`${url}/${example.route}`)} \\`,
    ...(keyed ? ['  -H "Authorization: Bearer $OPENAI_API_KEY" \\'] : []),
    ...curlBody(example, body),
  ],
  Shell: (url, _example, _body, keyed) => [
    `export OPENAI_BASE_URL=${quoted(url)}`,
    `export OPENAI_API_KEY=${keyed ? "YOUR_KEY" : "none"}`,
  ],
};

const chosenTask = () => view.data?.status.models.find(({ name }) => name === $("model").value)?.task ?? "chat";

function showSnippet() {
  const example = EXAMPLES[chosenTask()] ?? EXAMPLES.chat;
  const body = { model: $("model").value, ...example.fields };
  const keyed = "x-api-key" in authorization();
  setText($("snippet"), SNIPPETS[view.language](baseUrl(), example, body, keyed).join("\n"));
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
  useZone(data.status.time_zone ?? "UTC");
  showHeader(data);
  showFigures(data);
  showCharts();
  showTables(data);
  showPast(data);
  if (saved) return;
  const chosen = $("model").value;
  fill($("model"), data.status.models.map(({ name }) => new Option(name, name)));
  if (chosen !== $("model").value && data.status.models.some(({ name }) => name === chosen)) $("model").value = chosen;
  showSnippet();
}

/** For an endpoint that has not said that it has ended. `refusal` is its answer to this page's key, if it gave one. */
function showSilence(refusal) {
  const status = view.data?.status;
  const since = status && clock(view.at, Date.now() - view.heardAt < 43_200_000 ? "second" : "day");
  let problem = "The endpoint does not answer.";
  if (refusal && location.hash) problem = `The endpoint says: ${refusal}.`;
  else if (refusal) problem = "The endpoint wants a key: end this page's address with #key=KEY.";
  else if (status) problem = `The endpoint does not answer: it has been unreachable since ${since}, and may have ended.`;
  notice("offline", status ? `${problem} The figures are from ${refusal ? since : "then"}.` : problem);
  if (status) showHeader(view.data);
  setText($("detail"), "");
  fill($("warnings"), []);
  showState(status?.name ?? "Endpoint", refusal ? "refused" : "unreachable");
}

/** While it answers, the endpoint sets the pace: it holds each poll for a moment, or until it ends. */
async function fetchData() {
  const headers = { ...authorization(), ...(view.isReachable && { Prefer: "wait=2" }) };
  try {
    const response = await fetch("dashboard.json", { headers, cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
    const body = await response.json();
    if (response.ok) return { data: body };
    return response.status === 401 ? { refusal: errorText(body.error) } : {};
  } catch {
    return {};
  }
}

async function poll() {
  const { data, refusal } = await fetchData();
  if (data && view.data && data.started_at !== view.data.started_at) return location.reload();
  view.hasEnded ||= data?.status.state === "ended";
  view.isReachable = Boolean(data) && !["ended", "detached"].includes(data.status.state);
  // A timer would be slowed down in a tab that is not in view.
  if (view.isReachable) poll();
  else setTimeout(poll, RETRY_MS);

  document.body.classList.toggle("stale", !view.isReachable);
  if (data) {
    view.heardAt = Date.now();
    show(data, seconds(data.now));
    notice("offline", view.hasEnded ? `The endpoint ended at ${clock(view.at, "second")}. The figures are from then.` : "");
  } else if (!view.hasEnded) {
    showSilence(refusal);
  }
  showChatControls();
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
  const response = await fetch("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json", ...authorization() },
    body: JSON.stringify({ model: $("model").value, messages, stream: true }),
    signal,
  });
  if (!response.ok) {
    const body = await response.json().catch(() => null);
    if (body?.error?.code === "context_length_exceeded") throw new ContextFull("This message does not fit.");
    throw new Error(body?.error ? errorText(body.error) : `The endpoint answered with status ${response.status}.`);
  }
  for await (const event of events(response)) {
    if (event.error) throw new Error(errorText(event.error));
    const choice = event.choices?.[0];
    onDelta(choice?.delta ?? {});
    if (choice?.finish_reason === "length") throw new ContextFull("This answer was cut short.");
  }
}

class ContextFull extends Error {}

function showChatError(error) {
  if (!(error instanceof ContextFull)) return $("messages").append(el("p", "notice bad", error.message));
  const offer = el("button", "", "Start a new chat");
  offer.addEventListener("click", clearChat);
  $("messages").append(el("p", "notice", `${error.message} The model has no more room in this chat.`), offer);
}

async function ask(event) {
  event.preventDefault();
  const content = $("prompt").value.trim();
  if (!content || $("send").disabled) return;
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
    if (!signal.aborted) following(box, () => showChatError(error));
    if (!answer && !signal.aborted) $("prompt").value ||= content;
  }
  // Chat templates want the roles to alternate, so an unanswered question is forgotten.
  if (answer) past.push(question, { role: "assistant", content: answer });
  else reply.remove();
  setBusy(null);
}

function setBusy(controller) {
  chat.controller = controller;
  showChatControls();
  return controller;
}

/** Send and Stop keep their places, so that a second click on one never lands on the other. */
function showChatControls() {
  const chats = chosenTask() === "chat";
  const isOpen = view.isReachable && chats && view.data.status.state !== "draining";
  notice("silent", chats ? "" : `This model is for ${chosenTask()}, and does not chat. The snippets show how to use it.`);
  $("messages").hidden = !chats;
  // A box that is disabled loses the focus, so a lost poll leaves it as it is.
  $("prompt").disabled = !chats || view.hasEnded;
  $("send").disabled = !isOpen || Boolean(chat.controller);
  $("stop").disabled = !chat.controller;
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
  useZone(status.time_zone ?? "UTC");
  notice("report", `This is a saved report${at ? `, with data up to ${clock(at, "full")}` : ""}. It does not update.`);
  show(saved, at);
} else {
  picker("languages", Object.keys(SNIPPETS), "language", showSnippet);
  $("model").addEventListener("change", showSnippet);
  $("model").addEventListener("change", showChatControls);
  $("copy").addEventListener("click", copySnippet);
  $("ask").addEventListener("submit", ask);
  $("stop").addEventListener("click", () => chat.controller?.abort());
  $("clear").addEventListener("click", clearChat);
  addEventListener("hashchange", () => location.reload());
  poll();
}
