/** The calls for schedules, which are `client.schedules`. */

import { randomUUID } from "node:crypto";

import type { Connection } from "./connection.js";
import { RefusedError } from "./errors.js";
import type { Firing, Schedule } from "./gen/perdure/v1/schedules_pb.js";

export interface ScheduleOptions {
  /** Five fields, such as "30 7 * * 1-5". Give this or `everyS`. */
  cron?: string;
  everyS?: number;
  /** An IANA name. By default UTC. */
  timezone?: string;
  agent?: string;
  /** What a firing does if the last run is still open. By default it is skipped. */
  overlap?: "skip" | "queue" | "replace" | "allow";
  /** How late the last missed time may still fire. By default an hour. */
  catchUpS?: number;
  /** One session for all firings. */
  session?: string;
  /** Change the schedule if there is one of this name. It keeps its firings and its pause. */
  replace?: boolean;
  commandId?: string;
}

export class Schedules {
  readonly #connection: Connection;

  constructor(connection: Connection) {
    this.#connection = connection;
  }

  /** Sends an agent `prompt` at set times, from now on. */
  async create(name: string, prompt: string, options: ScheduleOptions): Promise<Schedule> {
    for (const key of ["everyS", "catchUpS"] as const) {
      const value = options[key] ?? 0;
      if (value !== value >>> 0) throw new RefusedError("invalid", `${key} is a whole number of seconds, not ${value}`);
    }
    const request = { ...options, name, prompt, commandId: options.commandId || randomUUID() };
    return (await this.#connection.call((to, call) => to.schedules.createSchedule(request, call))).schedule!;
  }

  /** The tenant's schedules, by name. */
  async list(): Promise<Schedule[]> {
    const schedules: Schedule[] = [];
    let pageToken = "";
    do {
      const page = await this.#connection.call((to, call) => to.schedules.listSchedules({ pageToken }, call));
      schedules.push(...page.schedules);
      pageToken = page.nextPageToken;
    } while (pageToken);
    return schedules;
  }

  /** One schedule, with its next three times. */
  async get(name: string): Promise<Schedule> {
    return (await this.#connection.call((to, call) => to.schedules.getSchedule({ name }, call))).schedule!;
  }

  /** A schedule's firings, newest first. The last 1,000 are kept. */
  async firings(name: string, limit = 50): Promise<Firing[]> {
    return (await this.#connection.call((to, call) => to.schedules.listFirings({ name, limit }, call))).firings;
  }

  /** Stops a schedule from firing by the clock. Its open runs carry on. */
  async pause(name: string): Promise<Schedule> {
    return (await this.#connection.call((to, call) => to.schedules.pauseSchedule({ name }, call))).schedule!;
  }

  /** Starts a paused schedule again from now. */
  async resume(name: string): Promise<Schedule> {
    return (await this.#connection.call((to, call) => to.schedules.resumeSchedule({ name }, call))).schedule!;
  }

  /** Fires a schedule now. Its rule for overlaps applies, so look at the firing's `outcome`. */
  async trigger(name: string, options: { commandId?: string } = {}): Promise<Firing> {
    const request = { name, commandId: options.commandId || randomUUID() };
    return (await this.#connection.call((to, call) => to.schedules.triggerSchedule(request, call))).firing!;
  }

  /** Removes a schedule and its firings. If the first reply is lost, the retry is refused as `not_found`. */
  async delete(name: string): Promise<void> {
    await this.#connection.call((to, call) => to.schedules.deleteSchedule({ name }, call));
  }
}
