// A job's log, as it grows.

import { jobPath, request } from "./api.js";
import { h } from "./dom.js";

const KEPT_CHARACTERS = 200_000;

export class Log {
  element = h("pre.log", { tabIndex: 0 });
  #stream;
  #isComplete = false;

  // A browser allows a host only six connections, so a hidden tab gives its one up.
  constructor(id, signal) {
    this.path = `${jobPath(id)}/logs`;
    signal.addEventListener("abort", () => this.#stream?.abort());
    document.addEventListener("visibilitychange", () => document.hidden && this.#stream?.abort(), { signal });
  }

  // Opens the stream again if it has ended, unless all has been read of a job that can say no more.
  async follow(hasEnded) {
    if (this.#stream || (hasEnded && this.#isComplete)) return;
    this.#stream = new AbortController();
    this.#isComplete = await this.#read(this.#stream.signal).then(() => hasEnded, () => false);
    this.#stream = null;
  }

  async #read(signal) {
    const response = await request(this.path, { query: { follow: true, offset: -2 * KEPT_CHARACTERS }, signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let text = "";
    for (let part; !(part = await reader.read()).done;) {
      text += part.value;
      if (text.length > KEPT_CHARACTERS) text = `(trainctl logs shows the earlier lines)\n…${text.slice(-KEPT_CHARACTERS)}`;
      const box = this.element;
      const isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
      box.textContent = text;
      if (isAtEnd) box.scrollTop = box.scrollHeight;
    }
  }
}
