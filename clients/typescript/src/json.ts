/** JSON that keeps its values: `JSON.parse` rounds long integers, and `JSON.stringify` drops what it cannot hold. */

import { RefusedError } from "./errors.js";

/** An integer that is too large for a number becomes a bigint. */
export function parseExactly(text: string): unknown {
  return JSON.parse(text, (_key, value, { source = "" }: { source?: string } = {}) =>
    /^-?\d+$/.test(source) && !Number.isSafeInteger(value) ? BigInt(source) : value,
  );
}

/** A replacer for `JSON.stringify` that writes a bigint in full. */
export function withBigints(_key: string, value: unknown): unknown {
  return typeof value === "bigint"
    ? (JSON as unknown as { rawJSON(text: string): unknown }).rawJSON(`${value}`)
    : value;
}

/** Refuses what `JSON.stringify` would drop or turn into something else. `what` names the data in messages. */
export function stringifyExactly(data: unknown, what: string): string {
  return JSON.stringify(data, (key, value: unknown) => {
    const refuse = (problem: string) =>
      new RefusedError("invalid", `the ${what}'s ${key || "input"} ${problem}`);
    if (typeof value === "number" && Number.isInteger(value) && !Number.isSafeInteger(value)) {
      throw refuse("is too large for a number to hold exactly; pass a bigint, or an edit as JSON text");
    }
    const lost = typeof value === "number" ? !Number.isFinite(value) : key !== "" && value === undefined;
    if (lost || value instanceof Map || value instanceof Set) {
      throw refuse(`is ${value}, which JSON cannot hold; give it a plain value, or leave it out`);
    }
    return withBigints(key, value);
  });
}
