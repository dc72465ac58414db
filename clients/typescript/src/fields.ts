// The library's names are those of SQL and of the messages, in camel case.

/** Gives the fields that are set, under their names in snake case. A mistyped one throws, also in plain JavaScript. */
export function renamed<T extends object>(given: T, ...known: (keyof T)[]): Record<string, unknown> {
  const fields: Record<string, unknown> = {};
  for (const [name, value] of Object.entries(given)) {
    if (!known.includes(name as keyof T)) throw new TypeError(`unknown field "${name}"`);
    if (value !== undefined) fields[name.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`)] = value;
  }
  return fields;
}
