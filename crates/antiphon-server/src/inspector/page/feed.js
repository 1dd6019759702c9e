// Keeps a copy of the server's list of requests, by asking for what has changed.

const KEY = "antiphon-key";

/** The server will not answer with the key that it was given, or without one. */
export class Locked extends Error {}

export class Feed {
  /** Oldest first. A request that changes is replaced by a new object. */
  requests = [];
  keepsText = false;
  #run = null;
  #revision = 0;

  get key() {
    return sessionStorage.getItem(KEY);
  }

  set key(key) {
    sessionStorage.setItem(KEY, key);
  }

  /** Resolves to "same", "changed" or "restarted". */
  async poll() {
    const report = await this.#ask();
    if (this.#run !== null && report.run !== this.#run) {
      [this.requests, this.#run, this.#revision] = [[], null, 0];
      return "restarted";
    }
    const kept = this.requests.filter((request) => request.number >= report.oldest);
    const byNumber = new Map([...kept, ...report.requests].map((request) => [request.number, request]));
    const changed = this.#run === null || report.requests.length > 0;
    this.requests = [...byNumber.values()].sort((one, other) => one.number - other.number);
    [this.keepsText, this.#run, this.#revision] = [report.keeps_text, report.run, report.revision];
    return changed ? "changed" : "same";
  }

  async #ask() {
    const response = await fetch(new URL(`requests?since=${this.#revision}`, import.meta.url), {
      headers: this.key ? { "x-api-key": this.key } : {},
      signal: AbortSignal.timeout(10_000),
    });
    const body = await response.json();
    if (response.ok) return body;
    throw new ([401, 403].includes(response.status) ? Locked : Error)(body.error.message);
  }
}
