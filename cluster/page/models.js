// A card for each model of /cluster.

import { element } from "./dom.js";
import { meanSeconds, throughput } from "./rates.js";

const TONES = { ready: "good", PASS: "good", starting: "wary", restarting: "wary", draining: "wary", PENDING: "wary" };
const LATENCIES = {
  "to first token": "vllm:time_to_first_token_seconds",
  "between tokens": "vllm:inter_token_latency_seconds",
  "end to end": "vllm:e2e_request_latency_seconds",
};

const number = (value, digits = 0) => value?.toLocaleString("en", { maximumFractionDigits: digits }) ?? "–";
const badge = (word) => element("span", `badge ${TONES[word] ?? "bad"}`, word);
const small = (text) => element("small", "", text);
const remark = (text) => element("p", "remark", text);
const figure = (value, caption) => element("div", "figure", element("b", "", value), small(caption));

export function modelCard(model) {
  if (model.error && !model.max_seq_len) {
    const heading = element("div", "heading", element("h2", "", model.name), badge("failed"));
    return element("section", "card model", heading, remark(model.error));
  }
  const pools = Map.groupBy(model.replicas, (replica) => replica.role);
  const backend = model.replicas.find((replica) => replica.backend)?.backend;
  const facts = [backend, `${number(model.max_seq_len)} tokens of context`].filter(Boolean).join(" · ");
  return element(
    "section",
    "card model",
    element("div", "heading", element("h2", "", model.name), small(facts)),
    ...[model.error, rollout(model.rollout)].filter(Boolean).map(remark),
    ...traffic(model.name),
    ...[...pools].flatMap(([role, replicas]) => pool(role, replicas, model.pools?.find((each) => each.role === role))),
    ...(model.precheck ? precheck(model.precheck, model.transfers) : []),
  );
}

function rollout(progress) {
  const { state, version, checkpoint, error } = progress ?? {};
  const verb = { rolling_out: "Rolling out", rolling_back: "Rolling back to", rolled_back: "Rolled back to" }[state];
  return verb && `${verb} version ${version}, from ${checkpoint}. ${error ?? ""}`.trim();
}

function traffic(model) {
  const rates = throughput(model);
  const highest = Math.max(1, ...rates);
  const bars = rates.map((rate) => {
    const bar = element("i", "");
    bar.style.height = `${Math.round((100 * rate) / highest)}%`;
    return bar;
  });
  const latencies = Object.entries(LATENCIES).map(([caption, name]) => figure(duration(meanSeconds(name, model)), caption));
  const trend = Object.assign(element("div", "trend", ...bars), { title: "Tokens a second, over the last minute" });
  return [element("div", "figures", figure(number(rates.at(-1), 1), "tokens a second"), ...latencies), trend];
}

function duration(seconds) {
  if (!Number.isFinite(seconds)) return "–";
  return seconds < 1 ? `${number(seconds * 1000, seconds < 0.1 ? 1 : 0)} ms` : `${number(seconds, 1)} s`;
}

function pool(role, replicas, bounds) {
  const isMixed = replicas.some(({ version }) => version !== replicas[0].version);
  const range = bounds && bounds.min < bounds.max ? `, ${bounds.min} to ${bounds.max} replicas` : "";
  const rows = replicas.map((replica) => [
    [replica.name, ...(isMixed ? [small(` ${replica.version}`)] : [])],
    [badge(replica.state)],
    [number(replica.running)],
    [number(replica.waiting)],
    kvUse(replica.kv_blocks),
    [number(replica.restarts)],
    replica.ranks.map(rank),
  ]);
  return [
    element("h3", "", `${role[0].toUpperCase()}${role.slice(1)} pool${range}`),
    table("replicas", ["Replica", "State", "Running", "Waiting", "KV blocks", "Restarts", "Ranks"], rows),
    ...replicas.filter((each) => each.last_error).map((each) => remark(`${each.name} last went down: ${each.last_error}`)),
  ];
}

function kvUse({ in_use, total }) {
  if (!total) return ["–"];
  const bar = Object.assign(element("progress", ""), { max: total, value: in_use });
  return [bar, `${number(in_use)} / ${number(total)}`];
}

function rank({ tp_rank, pp_rank, node, gpu, pid }) {
  const line = small(`pp${pp_rank} tp${tp_rank} · ${node} · ${gpu === null ? "CPU" : `GPU ${gpu}`}`);
  return Object.assign(line, { title: `Process ${pid}` });
}

function precheck({ verdict, pairs }, transfers) {
  const rows = pairs.map((pair) => [
    [pair.prefill],
    [pair.decode],
    [badge(pair.verdict)],
    [pair.transport ?? "–"],
    [number(pair.bandwidth_gbps, 1)],
    [number(pair.latency_ms, 1)],
  ]);
  return [
    element("h3", "", "Precheck ", badge(verdict)),
    table("pairs", ["From", "To", "Verdict", "Transport", "Gbit/s", "Latency, ms"], rows),
    ...pairs.filter((pair) => pair.detail).map((pair) => remark(`${pair.prefill} to ${pair.decode}: ${pair.detail}`)),
    remark(`Transfers: ${number(transfers.completed)} completed, ${number(transfers.failed)} failed`),
  ];
}

function table(className, columns, rows) {
  const head = element("tr", "", ...columns.map((column) => element("th", "", column)));
  const body = rows.map((row) => element("tr", "", ...row.map((cell) => element("td", "", ...cell))));
  return element("div", "table", element("table", className, head, ...body));
}
