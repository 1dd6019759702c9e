// Polls the server, and shows one of three things: the key form, the empty page or the traffic.

import { Feed, Locked } from "./feed.js";
import { setUpList } from "./list.js";
import { showFindings, showTotals } from "./overview.js";
import { byId, fill } from "./parts.js";
import { setUpPlot, showPlot } from "./plot.js";

const POLL_MS = 1000;

const feed = new Feed();
const showList = setUpList(draw, focusOn);
let paused = false;
/** The number of the one conversation that is shown, if the reader chose one. */
let focused = null;
/** The request that the reader last went to. */
let revealed = null;

function draw() {
  const chosen = feed.requests.filter((request) => request.conversation === focused);
  const requests = chosen.length ? chosen : feed.requests;
  showOnly(requests.length ? "traffic" : "empty");
  if (!requests.length) return;
  byId("scope").hidden = !chosen.length;
  fill(byId("scope").firstChild, `Showing only conversation ${focused}.`);
  showTotals(requests);
  showPlot(requests, reveal);
  showFindings(requests, feed.keepsText, reveal);
  showList(requests, byId("only-misses").checked, revealed);
}

function showOnly(id) {
  for (const other of ["unlock", "empty", "traffic"]) byId(other).hidden = other !== id;
  byId("pause").hidden = id !== "traffic";
}

function showStatus(status) {
  // A screen reader would announce it again.
  if (byId("status").textContent === status) return;
  fill(byId("status"), status);
  byId("status").className = status.toLowerCase();
}

function focusOn(conversation) {
  focused = conversation;
  draw();
  (conversation === null ? byId("pause") : byId("scope").lastChild).focus();
}

function reveal(request) {
  revealed = request;
  byId("only-misses").checked &&= request.misses.length > 0;
  draw();
  const row = byId(`request-${request.number}`);
  row.open = true;
  row.firstChild.focus({ preventScroll: true });
  row.scrollIntoView({ block: "center" });
}

/** Runs until the server asks for a key. */
async function follow() {
  for (;;) {
    try {
      const news = paused || document.hidden ? "same" : await feed.poll();
      if (news === "restarted") [focused, revealed] = [null, null];
      if (news !== "same" || !byId("unlock").hidden) draw();
      showStatus(paused ? "Paused" : "Live");
    } catch (error) {
      if (error instanceof Locked) return askForKey(error);
      showStatus("Offline");
      console.warn(error);
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

function askForKey(refusal) {
  showOnly("unlock");
  showStatus("Locked");
  fill(byId("refusal"), feed.key && refusal.message);
  byId("key").value = feed.key = "";
  byId("key").focus();
  // Once only, or a second press would start a second loop.
  byId("unlock").addEventListener("submit", unlock, { once: true });
}

function unlock() {
  feed.key = byId("key").value.trim();
  follow();
}

byId("unlock").onsubmit = (event) => event.preventDefault();
byId("pause").onclick = () => {
  paused = !paused;
  fill(byId("pause"), paused ? "Resume" : "Pause");
  showStatus(paused ? "Paused" : "Live");
};
byId("scope").lastChild.onclick = () => focusOn(null);
byId("only-misses").onchange = draw;
fill(byId("address"), new URL(".", location).href.slice(0, -1));
setUpPlot(draw);
follow();
