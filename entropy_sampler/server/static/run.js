// One press of the button: the model's streams, written into the story as they arrive.
//
// A view gives a plan, which has:
//   parent       the version that it grows from
//   facts        what its versions record, such as their cause
//   beginnings   for each text, the pieces that it goes on from
//   streams(fields, signal)    a promise of the streams; each event has its text's `index`
//   stateFor(outputs)          the story's state with those texts in it
//   isBeforeWord if true, a word follows the place to write in
//   isChoice     if true, each text is a version of its own, and the story stays where it is

import { Output } from "./output.js";

const ENDINGS = {
  end: "The model ended the text",
  join: "The text leads into what follows",
  stop_string: "The text met a stop string",
  grammar: "The grammar allows no more",
  max_tokens: "The text reached the length that you set",
  context: "The model's context is full",
  stuck: "The bans or the grammar left no way on",
};

export class Run {
  ids = []; // Its versions. None is made until there is something to put in it.
  hasParted = false; // Whether another tab changed the story meanwhile.
  #stopper = new AbortController();
  #growers = [];

  constructor(story, plan) {
    this.story = story;
    this.plan = plan;
    this.outputs = plan.beginnings.map((pieces) => new Output(pieces));
  }

  get tokens() {
    return this.outputs.reduce((sum, output) => sum + output.tokens, 0);
  }

  // Why it ended, in words.
  get ending() {
    if (this.outputs.some(({ finish }) => !finish)) return "You stopped it.";
    if (!this.ids.length && this.outputs[0].finish === "end") return "The model takes the text to be finished. Add a few words to lead it on.";
    const causes = this.outputs.map(({ finish }) => (finish === "end" && this.plan.leadsIn ? "join" : finish));
    return [...new Set(causes)].map((cause) => `${ENDINGS[cause] ?? ENDINGS.end}.`).join(" ");
  }

  stop() {
    this.#stopper.abort();
  }

  async write(fields, onChange) {
    const { signal } = this.#stopper;
    const read = async (stream) => {
      for await (const event of stream) {
        if (signal.aborted) return;
        this.#take(event);
        onChange();
      }
    };
    this.story.close();
    try {
      await Promise.all((await this.plan.streams(fields, signal)).map(read));
    } catch (error) {
      if (!signal.aborted) throw error;
    } finally {
      this.stop();
      if (this.plan.isBeforeWord && !fields.grammar && !fields.json_schema) this.#spaceUnfinished();
      this.story.close();
    }
  }

  // The server puts a space before the next word, but only at the end of a stream.
  #spaceUnfinished() {
    this.outputs.forEach(({ finish, text }, index) => !finish && /\S$/.test(text) && this.#take({ index, text: " " }));
  }

  #take(event) {
    const { plan, story } = this;
    const output = this.outputs[event.index];
    output.push(event);
    const words = output.text || output.reasoning;
    if (!words) return;
    const [slot, outputs] = plan.isChoice ? [event.index, [output]] : [0, this.outputs];
    this.#growers[slot] ??= story.sprout(plan.parent, plan.facts);
    this.ids[slot] = this.#growers[slot](plan.stateFor(outputs), { words });
    if (!plan.isChoice) story.follow(this.ids[0]);
  }
}
