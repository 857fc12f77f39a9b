// The latest overview, for the sidebar and the notifications.

import { Poll } from "@lumino/polling";
import { Signal } from "@lumino/signaling";
import { messageOf, type Overview } from "./server";

const WATCHED_MS = 1000;
const UNWATCHED_MS = 4000;
const LONGEST_BACKOFF_MS = 30_000;

export class Feed {
  readonly changed = new Signal<this, void>(this);
  /** Kept after an error, so that the list does not vanish whenever one request fails. */
  overview: Overview | null = null;
  error = "";
  private readonly poll: Poll;

  constructor(read: () => Promise<Overview>) {
    this.poll = new Poll({
      name: "training-workbench:overview",
      frequency: { interval: UNWATCHED_MS, backoff: true, max: LONGEST_BACKOFF_MS },
      standby: "when-hidden",
      factory: async () => {
        try {
          this.overview = await read();
          this.error = "";
        } catch (error) {
          this.error = messageOf(error);
          throw error;
        } finally {
          this.changed.emit();
        }
      },
    });
  }

  set watched(watched: boolean) {
    this.poll.frequency = { ...this.poll.frequency, interval: watched ? WATCHED_MS : UNWATCHED_MS };
    if (watched) this.refresh();
  }

  refresh(): void {
    void this.poll.refresh();
  }
}
