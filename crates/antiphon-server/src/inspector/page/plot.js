// One column for each of the latest requests, in the order of their arrival.

import { KINDS, byId, clock, compact, count, dollars, fill, make, plural, seconds, segment, sum } from "./parts.js";

const MAX_COLUMNS = 120;

const single = (field) => (request) => [["plain", request[field]]];

/** Each gives the pieces of a request's column, from the bottom up. */
const MEASURES = {
  Tokens: { write: compact, pieces: ({ tokens }) => Object.keys(KINDS).map((kind) => [kind, tokens?.[kind]]) },
  "First token": { write: seconds, pieces: single("first_token_seconds") },
  "Tokens/s": { write: compact, pieces: single("tokens_per_second") },
  Cost: { write: dollars, pieces: single("cost") },
};

export function setUpPlot(redraw) {
  for (const name of Object.keys(MEASURES)) {
    const choice = Object.assign(make("input.unseen"), { type: "radio", name: "measure", value: name });
    choice.checked = name === "Tokens";
    choice.onchange = redraw;
    byId("measures").append(make("label", choice, name));
  }
}

export function showPlot(all, reveal) {
  const name = byId("measures").querySelector(":checked").value;
  const { write, pieces } = MEASURES[name];
  const requests = all.slice(-MAX_COLUMNS);
  const height = (request) => sum(pieces(request), ([, value]) => value);
  const highest = Math.max(...requests.map(height));
  const top = roundUp(highest || 1);

  const column = (request) => {
    const segments = pieces(request).flatMap(([kind, value]) => (value ? segment(kind, value / top) : []));
    const element = make("div.column", segments, request.misses.length > 0 && make("span.mark"));
    const heading = `Request ${request.number} at ${clock(request.at)}: ${write(height(request))}`;
    element.title = [heading, ...request.misses.map((miss) => miss.label)].join("\n");
    element.onclick = () => reveal(request);
    return element;
  };
  const ticks = new Set([0, requests.length >> 1, requests.length - 1]);
  fill(
    byId("chart"),
    make("div.scale", [top, top / 2, 0].map((value) => make("span", value ? write(value) : "0"))),
    make("div.columns", requests.map(column)),
    make("div.times", [...ticks].map((index) => make("span", clock(requests[index].at)))),
  );
  byId("chart").ariaLabel = `${name} of ${plural(requests.length, "request")}, up to ${write(highest)}`;

  const kinds = name === "Tokens" ? Object.entries(KINDS) : [];
  fill(
    byId("legend"),
    kinds.map(([kind, label]) => make("li", make(`span.swatch.${kind}`), label)),
    make("li", make("span.mark"), "Miss"),
    all.length > requests.length && make("li", `The latest ${requests.length} of ${count(all.length)} requests`),
  );
}

/** The next number whose half is round too. */
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10].find((step) => step * unit >= value);
}
