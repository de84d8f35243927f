// One generation: streams one or more completions, and writes them into the story as they arrive.
//
// A view describes the generation with a plan:
//   parent        the id of the version to start from
//   metadata      fields to store in each new version, such as `cause`
//   prefixes      for each completion, the pieces that it continues
//   hasSuffix     true if the completion fills a gap before existing text
//   isBeforeWord  true if that text starts with a word
//   isChoice      true if each completion becomes its own version, for the user to choose from
//   seed, notice  optional: a seed to reuse, and a sentence for the status line
//   streams(fields, signal)  resolves to the event streams; each event has its completion's `index`
//   stateFor(completions)    the story's state with those completions in it
//   onWritten()              optional: called at the end, if there is new text
//   caret(completions)       optional: the [editor, offset] at the end of the new text

import { Completion } from "./completion.js";

const ENDINGS = {
  end: "The model ended the text",
  join: "The text leads into what follows",
  stop_string: "The text met a stop string",
  grammar: "The grammar allows no more",
  max_tokens: "The text reached the length that you set",
  context: "The model's context is full",
  stuck: "The bans or the grammar allow no next token",
};

export class Generation {
  ids = []; // The ids of its versions. Each is created when its first text arrives.
  hasDiverged = false; // Whether another tab changed the story meanwhile.
  #abortController = new AbortController();
  #updaters = [];
  #isStoppedByUser = false;

  constructor(story, plan) {
    this.story = story;
    this.plan = plan;
    this.completions = plan.prefixes.map((pieces) => new Completion(pieces));
  }

  get tokens() {
    return this.completions.reduce((sum, completion) => sum + completion.tokens, 0);
  }

  // The finish reasons, as sentences for the status line.
  get ending() {
    if (this.completions.some(({ finish }) => !finish)) return this.#isStoppedByUser ? "You stopped it." : "It was stopped, since its story was closed.";
    if (!this.ids.length && this.completions[0].finish === "end") return "The model considers the text finished. Add a few words for it to continue.";
    const causes = this.completions.map(({ finish }) => (finish === "end" && this.plan.hasSuffix ? "join" : finish));
    return [...new Set(causes)].map((cause) => `${ENDINGS[cause] ?? ENDINGS.end}.`).join(" ");
  }

  stop() {
    this.#abortController.abort();
  }

  stopForUser() {
    this.#isStoppedByUser = true;
    this.stop();
  }

  async run(fields, onChange) {
    const { signal } = this.#abortController;
    const read = async (stream) => {
      for await (const event of stream) {
        if (signal.aborted) return;
        this.#receive(event);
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
      if (this.ids.length) this.plan.onWritten?.();
      this.story.close();
    }
  }

  // The server adds the space before the suffix only when a completion finishes, not when it is stopped.
  #spaceUnfinished() {
    this.completions.forEach(({ finish, text }, index) => !finish && /\S$/.test(text) && this.#receive({ index, text: " " }));
  }

  #receive(event) {
    const { plan, story } = this;
    const completion = this.completions[event.index];
    completion.push(event);
    const words = completion.text || completion.reasoning;
    if (!words) return;
    const [slot, completions] = plan.isChoice ? [event.index, [completion]] : [0, this.completions];
    this.#updaters[slot] ??= story.createChild(plan.parent, plan.metadata);
    this.ids[slot] = this.#updaters[slot](plan.stateFor(completions), { words });
    if (!plan.isChoice) story.follow(this.ids[0]);
  }
}
