// What `GET /v1/speculation` says: the controller's beliefs, and the replicas.

import { plot } from "./charts.js";
import { ORIGIN_NAMES, byId, element, isSelected, setText } from "./dom.js";

const LINK_HISTORY_S = 60;
const NOTHING_YET = "Nothing measured yet";

let linkHistory = []; // [seconds, ms]

export function showStatus({ pairs, replicas, drafters, is_operator: isOperator }) {
  const modelOf = (role) => shortName(replicas.find((replica) => replica.role === role)?.model ?? "");
  const noPairs = isOperator === false ? "No measurements are shown to this key." : "Nothing is measured yet.";
  setText("models", [modelOf("target"), modelOf("draft")].filter(Boolean).join(", drafted by "));
  setText("reason", pairs.map((pair) => pair.reason).join("\n") || noPairs);
  setText("notes", [...new Set(replicas.flatMap(notesOf))].join("\n"));
  if (!isSelected("replicas")) byId("replicas").replaceChildren(...replicas.map(replicaRow));
  const busiest = pairs.reduce((best, pair) => (pair.num_sequences > best.num_sequences ? pair : best), pairs[0]);
  showLink(busiest?.link_ms, drafters.includes("model"));
  showBeliefs(busiest);
  setText("recent", busiest ? describeRecent(busiest) : "");
  setText("policy", busiest ? describePolicy(busiest) : "");
}

/** What a replica noted as it loaded, and why it has no draft on its link. */
function notesOf({ notes = [], link }) {
  const problem = { refused: "refuses this target", connecting: "cannot be reached" }[link?.state];
  if (!problem) return notes;
  const draft = link.address ? `The draft at ${link.address}` : "The draft";
  return [...notes, `${draft} ${problem}${link.detail && ` (${link.detail})`}. Answers come without it until it is back.`];
}

function describeRecent({ recent }) {
  if (!recent.num_rounds) return "No rounds have run under these settings.";
  const rounds = `The last ${recent.num_rounds} rounds`;
  if (!recent.num_drafted) return `${rounds} drafted nothing.`;
  const depth = `${recent.mean_depth.toFixed(1)} tokens on average, and nothing in ${recent.num_plain_rounds} of them`;
  return `${rounds} drafted ${depth}. ${recent.num_accepted} of ${recent.num_drafted} guesses were accepted.`;
}

function describePolicy({ policy, hit_rate: hitRate, num_sequences: size }) {
  const parts = [`Planned for a batch of ${size}`];
  if (policy.ahead) parts.push(`${policy.ahead.num_tokens} tokens ahead on ${policy.ahead.num_branches} branches`);
  if (hitRate !== null) parts.push(`guesses ready in ${percent(hitRate)} of rounds`);
  if (policy.share < 1) parts.push(`${percent(policy.share)} of a shared draft`);
  return `${parts.join("; ")}.`;
}

function showLink(linkMs, hasDraft) {
  const nowS = performance.now() / 1000;
  if (Number.isFinite(linkMs)) linkHistory.push([nowS, linkMs]);
  linkHistory = linkHistory.filter(([atS]) => nowS - atS <= LINK_HISTORY_S);
  const points = linkHistory.map(([atS, ms]) => [atS - nowS, ms]);
  const xRange = [Math.min(points[0]?.[0] ?? 0, -10), 0];
  const empty = hasDraft ? NOTHING_YET : "No draft model";
  plot("link-chart", [{ kind: "area", origin: "model", points }], { xRange, xUnit: " s", empty });
}

function showBeliefs(pair) {
  const costs = (pair?.cost_by_width ?? []).map((cost) => [cost.width, cost.verify_ms]);
  const perDrafter = (points) =>
    Object.entries(pair?.drafters ?? {}).map(([origin, drafter]) => ({
      kind: "dots",
      origin,
      label: ORIGIN_NAMES[origin],
      points: points(drafter),
    }));
  const acceptance = perDrafter((drafter) => drafter.acceptance_by_position.map((share, i) => [i + 1, 100 * share]));
  const expected = perDrafter((drafter) => drafter.tokens_per_s_by_depth.map((speed, depth) => [depth, speed]));
  plot("cost-chart", [{ kind: "dots", origin: "target", points: costs }], { empty: NOTHING_YET });
  plot("acceptance-chart", acceptance, { yMax: 100, yUnit: "%", empty: NOTHING_YET });
  plot("expected-chart", expected, { empty: NOTHING_YET });
}

function replicaRow(replica) {
  const { kv } = replica;
  const memory = [gib(replica.peak_host_bytes, ""), gib(replica.peak_gpu_bytes, " GPU")].filter(Boolean).join(" + ");
  const cells = [
    shortName(replica.model ?? ""),
    replica.node,
    replica.device,
    replica.dtype && `${replica.dtype}, KV ${replica.kv_dtype}`,
    replica.num_sequences,
    replica.num_queued,
    kv && `${(kv.num_live_pages * kv.page_size).toLocaleString()} of ${(kv.num_pages * kv.page_size).toLocaleString()} tokens`,
    memory,
  ];
  const role = element("td", { "data-origin": replica.role === "target" ? "target" : "model" }, replica.role);
  return element("tr", { title: replica.id }, role, ...cells.map((text) => element("td", {}, String(text ?? "–") || "–")));
}

const shortName = (model) => model.split("/").filter(Boolean).at(-1) ?? "";
const percent = (share) => `${Math.round(100 * share)}%`;
const gib = (bytes, suffix) => (bytes ? `${(bytes / 2 ** 30).toFixed(1)} GiB${suffix}` : "");
