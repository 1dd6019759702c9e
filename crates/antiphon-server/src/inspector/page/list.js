// The conversations and their requests, newest first. Elements are kept from one poll to the next, so that
// what is open stays open and what has the focus keeps it.

import {
  KINDS, arrange, button, byId, clock, compact, count, dollars, explanation, fill, make, percent, plural, promptSize,
  readShare, seconds, segment, totalCost,
} from "./parts.js";

/** How many conversations, and how many requests of each, are shown before the reader asks for more. */
const CONVERSATIONS = 20;
const REQUESTS = 6;

const COLUMNS = ["Request", "Prompt", "Tokens", "Read", "First token", "Tokens/s", "Cost", "Stop"];

/** Shows the first items of a list, with a button for more, and keeps a view for each that is shown. */
class Pages {
  #views = new Map();

  constructor(element, limit, noun, makeView, redraw) {
    Object.assign(this, { element, limit, noun, makeView });
    this.more = button("", () => {
      this.limit *= 4;
      redraw();
    });
    this.more.className = "more";
  }

  /** `items` maps a number to what its view is to show. The `wanted` one is shown even beyond the limit. */
  show(items, wanted, ...context) {
    const numbers = [...items.keys()].sort((one, other) => other - one);
    const shown = numbers.filter((number, index) => index < this.limit || number === wanted);
    this.#views = new Map(shown.map((number) => [number, this.#views.get(number) ?? this.makeView(number)]));
    for (const [number, view] of this.#views) view.show(items.get(number), ...context);
    const rest = numbers.length - shown.length;
    fill(this.more, plural(rest, `earlier ${this.noun}`));
    arrange(this.element, [...this.#views.values()].map((view) => view.element).concat(rest ? this.more : []));
  }
}

/** Returns the function that shows some requests. `revealed` is one that must be among those shown. */
export function setUpList(redraw, focusOn) {
  const makeView = (number) => new Conversation(number, redraw, focusOn);
  const pages = new Pages(byId("conversations"), CONVERSATIONS, "conversation", makeView, redraw);
  return (requests, onlyMisses, revealed) => {
    const isListed = (request) => !onlyMisses || request.misses.length > 0;
    const conversations = [...Map.groupBy(requests, (request) => request.conversation)];
    const listed = conversations.filter(([, requests]) => requests.some(isListed));
    pages.show(new Map(listed), revealed?.conversation, isListed, revealed);
  };
}

class Conversation {
  constructor(number, redraw, focusOn) {
    const focus = button("Focus", () => focusOn(number));
    focus.ariaLabel = `Focus on conversation ${number}`;
    const columns = make("div.cells.heads", COLUMNS.map((name) => make("span", name)));
    columns.ariaHidden = true;
    this.number = number;
    this.heading = make("div");
    this.pages = new Pages(make("div"), REQUESTS, "request", (number) => new Request(number), redraw);
    this.element = make("article.card", make("header", this.heading, focus), columns, this.pages.element);
  }

  show(requests, isListed, revealed) {
    const [last, cost] = [requests.at(-1), totalCost(requests)];
    const facts = [
      last.model,
      last.workspace !== "default" && `workspace ${last.workspace}`,
      plural(requests.length, "request"),
      `${percent(readShare(requests))} read`,
      cost !== null && dollars(cost),
    ];
    const title = make("h3", last.title || `Conversation ${this.number}`);
    fill(this.heading, title, make("p.note", facts.filter(Boolean).join(" · ")));
    const listed = new Map(requests.filter(isListed).map((request) => [request.number, request]));
    this.pages.show(listed, revealed?.number, Math.max(1, ...requests.map(promptSize)));
  }
}

class Request {
  #shown = [];

  constructor(number) {
    this.element = make("details.request", make("summary.cells"), make("div.details"));
    this.element.id = `request-${number}`;
  }

  /** Bars are drawn to the scale of the conversation's `longest` prompt. */
  show(request, longest) {
    const [summary, details] = this.element.children;
    const [shownRequest, shownLongest] = this.#shown;
    this.#shown = [request, longest];
    if (request !== shownRequest || longest !== shownLongest) fill(summary, cells(request, longest));
    if (request === shownRequest) return;
    const misses = request.misses.map((miss) => make("div.miss", explanation(miss)));
    fill(details, request.error && make("p.error", request.error), misses, facts(request));
  }
}

function cells(request, longest) {
  const { tokens, reused, outcome, misses } = request;
  const cell = (name, value) => make("span.figure", make("span.label", `${name} `), value);
  const kinds = Object.keys(KINDS).filter((kind) => tokens?.[kind]);
  const bar = make("span.bar", kinds.map((kind) => segment(kind, tokens[kind] / longest)));
  bar.title = kinds.map((kind) => `${KINDS[kind]}: ${count(tokens[kind])}`).join("\n");
  // Only where the engine did better than the cache's rules is there something to add.
  const reuse = reused > tokens?.read && make("span.reuse", segment("reused", reused / longest), `${count(reused)} reused`);
  const state = outcome === null ? "running" : request.error ? "failed" : "ended";
  return [
    make("span.when", make("b", `${request.number}`), " ", clock(request.at)),
    make("span.prompt", bar, reuse, misses.map((miss) => make("span.tag", miss.label))),
    cell("Tokens", count(tokens && promptSize(request))),
    cell("Read", percent(readShare([request]))),
    cell("First token", seconds(request.first_token_seconds)),
    cell("Tokens/s", compact(request.tokens_per_second)),
    cell("Cost", dollars(request.cost)),
    make(`span.outcome.${state}`, outcome ?? "running"),
  ];
}

function facts(request) {
  const { tokens, compared_with: earlier } = request;
  const known = (value, write = count) => (value ?? null) !== null && write(value);
  const pairs = [
    ...Object.entries(KINDS).map(([kind, name]) => [[make(`span.swatch.${kind}`), name], known(tokens?.[kind])]),
    ["Truly reused", known(request.reused)],
    ["Output", known(tokens?.output)],
    ["Took", seconds(request.seconds)],
    ["Messages", known(request.messages)],
    ["Tools", known(request.tools)],
    ["Compared with", earlier && `request ${earlier.number}${earlier.same_conversation ? "" : ", of another conversation"}`],
    ["Model", request.model],
    ["Key", request.key],
    ["User", request.user],
    ["Request id", request.id],
  ];
  return make("dl", pairs.map(([name, value]) => value && make("div", make("dt", name), make("dd", value))));
}
