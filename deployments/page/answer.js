// One streamed answer: its coloured tokens, its figures, and the charts of its rounds.

import { plot } from "./charts.js";
import { ORIGIN_NAMES, byId, element } from "./dom.js";

const SPEED_WINDOW = 8; // chunks; a single round's speed is mostly luck
const FOLLOW_WITHIN_PX = 40; // a reader who has scrolled further up is left there
const FINISH_NOTES = { stop: "The model ended its answer.", length: "Cut off at the limit of tokens." };

export class Answer {
  #sentAtS;
  #chunks = []; // { atS, numTokens so far }
  #rounds = [];
  #counts = {};
  #frame = null;

  /** Takes the place of the last answer. */
  constructor(sentAtS) {
    this.#sentAtS = sentAtS;
    byId("answer").replaceChildren();
    byId("finish").textContent = "";
    this.#draw();
  }

  add({ token_origins: tokens, rounds, finish_reason: reason }) {
    if (reason) byId("finish").textContent = FINISH_NOTES[reason] ?? `Ended: ${reason}.`;
    this.#rounds.push(...(rounds ?? []));
    if (!tokens?.length) return;
    const box = byId("answer");
    const follows = box.scrollHeight - box.scrollTop - box.clientHeight < FOLLOW_WITHIN_PX;
    for (const { text, origin } of tokens) {
      this.#counts[origin] = (this.#counts[origin] ?? 0) + 1;
      if (text) box.append(element("span", { "data-origin": origin, title: ORIGIN_NAMES[origin] }, text));
    }
    if (follows) box.scrollTop = box.scrollHeight;
    const numTokens = (this.#chunks.at(-1)?.numTokens ?? 0) + tokens.length;
    this.#chunks.push({ atS: performance.now() / 1000 - this.#sentAtS, numTokens });
    this.#frame ??= requestAnimationFrame(() => this.#draw());
  }

  /** `cause` is why the stream ended early, if it did. The note stays as long as the answer does. */
  finish(cause) {
    if (cause) byId("finish").textContent ||= `This answer is incomplete. ${cause}`;
    cancelAnimationFrame(this.#frame);
    this.#draw();
  }

  #draw() {
    this.#frame = null;
    this.#drawFigures();
    this.#drawDepth();
    const speeds = this.#chunks.map((chunk, index) => [
      chunk.atS,
      speed(this.#chunks[Math.max(index - SPEED_WINDOW, 0)], chunk),
    ]);
    const points = speeds.filter(([, value]) => Number.isFinite(value));
    plot("speed-chart", [{ kind: "area", origin: "model", points }], { xUnit: " s" });
  }

  #drawFigures() {
    const total = (field) => this.#rounds.reduce((sum, round) => sum + round[field], 0);
    const [first, last] = [this.#chunks[0], this.#chunks.at(-1)];
    show("speed", first && speed(first, last), 1);
    show("first-token", first?.atS, 2, " s");
    show("acceptance", (100 * total("num_accepted")) / total("num_drafted"), 0, "%");
    show("mean-depth", total("num_drafted") / this.#rounds.length, 1);
    const origins = Object.keys(ORIGIN_NAMES).filter((origin) => this.#counts[origin]);
    const entry = (origin) => element("span", { "data-origin": origin }, `${this.#counts[origin]} from ${ORIGIN_NAMES[origin]}`);
    byId("legend").replaceChildren(...origins.map(entry));
  }

  #drawDepth() {
    const numbered = this.#rounds.map((round, index) => ({ ...round, number: index + 1 }));
    const series = Object.keys(ORIGIN_NAMES).flatMap((origin) => {
      const own = numbered.filter((round) => (round.drafter ?? "target") === origin);
      return [
        { kind: "faint", origin, points: own.map((round) => [round.number, round.num_drafted]) },
        { kind: "bars", origin, points: own.map((round) => [round.number, round.num_accepted]) },
      ];
    });
    plot("depth-chart", series, { xRange: [0.4, Math.max(numbered.length, 16) + 0.6], yMax: 4, whole: true });
  }
}

const speed = (from, to) => (to.numTokens - from.numTokens) / (to.atS - from.atS);

function show(id, value, digits, unit = "") {
  byId(id).textContent = Number.isFinite(value) ? value.toFixed(digits) + unit : "–";
}
