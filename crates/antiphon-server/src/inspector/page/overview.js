// The totals, and the causes of misses with the costliest first.

import {
  arrange, button, byId, compact, count, dollars, explanation, fill, make, percent, promptSize, readShare, sum, totalCost,
} from "./parts.js";

export function showTotals(requests) {
  const misses = requests.flatMap((request) => request.misses);
  const [cost, lost, lostTokens] = [totalCost(requests), totalCost(misses), sum(misses, (miss) => miss.tokens)];
  const running = requests.filter((request) => request.outcome === null).length;
  const [prompts, output] = [sum(requests, promptSize), sum(requests, (request) => request.tokens?.output)];
  const tile = (name, value, note, kind = "div.card") =>
    make(kind, make("dt", name), make("dd.value", value), make("dd.note", note));
  fill(
    byId("totals"),
    tile("Requests", count(requests.length), running ? `${count(running)} running` : "none running"),
    tile("Read from the cache", percent(readShare(requests)), `of ${compact(prompts)} prompt tokens`),
    tile("Cost", dollars(cost), cost === null ? "no price is set" : `with ${compact(output)} output tokens`),
    tile(
      "Lost to misses",
      lost === null ? compact(lostTokens) : dollars(lost),
      lost === null ? "tokens" : `on ${compact(lostTokens)} tokens`,
      misses.length ? "div.card.missed" : "div.card",
    ),
  );
}

/** By label. Each keeps its elements, so that its button keeps the focus. */
const findings = new Map();

export function showFindings(requests, keepsText, reveal) {
  const misses = requests.flatMap((request) => request.misses.map((miss) => ({ ...miss, request })));
  const groups = [...Map.groupBy(misses, (miss) => miss.label).values()];
  const tokens = (group) => sum(group, (miss) => miss.tokens);
  groups.sort((one, other) => totalCost(other) - totalCost(one) || tokens(other) - tokens(one));
  arrange(byId("causes"), groups.map((group) => finding(group, reveal)));
  byId("findings").hidden = misses.length === 0;
  byId("hint").hidden = keepsText;
}

function finding(group, reveal) {
  const latest = group.at(-1);
  if (!findings.has(latest.label)) findings.set(latest.label, make("article", make("div.miss"), button()));
  const element = findings.get(latest.label);
  const [text, link] = element.children;
  fill(text, explanation(latest, group));
  fill(link, `Show request ${latest.request.number}`);
  link.onclick = () => reveal(latest.request);
  return element;
}
