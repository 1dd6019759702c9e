// What the views share: making elements, writing figures, and the parts that describe a request.

export const byId = (id) => document.getElementById(id);

/** Makes an element from "tag.class.class". Strings among its children become text, never markup. */
export function make(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  fill(element, ...children);
  return element;
}

/** Replaces an element's children, leaving out any that are null, false or empty. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat().filter(Boolean));
}

/** Sets an element's children without moving those it has, which would take their focus away. */
export function arrange(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  children.forEach((child, index) => {
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  });
}

export function button(label, action) {
  return Object.assign(make("button", label), { type: "button", onclick: action });
}

export const sum = (items, value) => items.reduce((total, item) => total + (value(item) ?? 0), 0);

/** The sum of the costs that are known, or null if none is. */
export const totalCost = (items) => (items.some((it) => it.cost !== null) ? sum(items, (it) => it.cost) : null);

export const promptSize = ({ tokens }) => (tokens ? tokens.read + tokens.written + tokens.uncached : 0);

export const KINDS = { read: "Read from the cache", written: "Written to it", uncached: "Uncached" };

const NONE = "–";

function figure(options, unit = "") {
  const { format } = new Intl.NumberFormat("en", options);
  return (value) => (Number.isFinite(value) ? format(value) + unit : NONE);
}

const cents = figure({ style: "currency", currency: "USD" });
const fractionsOfCents = figure({ style: "currency", currency: "USD", minimumFractionDigits: 4 });
const wholeSeconds = figure({ maximumSignificantDigits: 3 }, " s");
const milliseconds = figure({ maximumSignificantDigits: 2, maximumFractionDigits: 0, roundingPriority: "morePrecision" }, " ms");

export const count = figure({ maximumFractionDigits: 0 });
export const compact = figure({ notation: "compact", maximumSignificantDigits: 3 });
export const percent = figure({ style: "percent" });
export const dollars = (value) => (value > 0 && value < 1 ? fractionsOfCents : cents)(value);
export const seconds = (value) => (value !== null && value < 1 ? milliseconds(value * 1000) : wholeSeconds(value));
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const clock = (at) => new Date(at * 1000).toLocaleTimeString("en-GB");

/** The share of the requests' prompts that was read from the cache. */
export const readShare = (requests) => sum(requests, (it) => it.tokens?.read) / sum(requests, promptSize);

/** A piece of a bar, which takes `share` of the bar's length. */
export function segment(kind, share) {
  const element = make(`span.segment.${kind}`);
  element.style.setProperty("--share", share);
  return element;
}

/** Explains a miss. `misses` are all that its heading should add up. */
export function explanation(miss, misses = [miss]) {
  const [tokens, cost] = [sum(misses, (it) => it.tokens), totalCost(misses)];
  const loss = [
    cost !== null && make("strong", dollars(cost)),
    make("span", plural(tokens, "token"), misses.length > 1 && ` in ${misses.length} requests`),
  ];
  return [
    make("header", make("h3", miss.label), make("p.loss", loss)),
    make("p.what", miss.what),
    miss.excerpt && excerpt(miss.excerpt),
    make("p.advice", miss.advice),
  ];
}

function excerpt({ lead, removed, added, trail }) {
  const line = (label, change) => make("div", make("span.side", label), make("code", lead, change, trail));
  return make("div.excerpt", line("before", make("del", removed)), line("after", make("ins", added)));
}
