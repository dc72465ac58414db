import js from "@eslint/js";
import typescript from "typescript-eslint";

const project = ["clients/typescript/tsconfig.json", "tests/typescript/tsconfig.json"];
const parserOptions = { project, tsconfigRootDir: `${import.meta.dirname}/..` };
// The runner awaits its tests.
const nodeTest = { from: "package", package: "node:test", name: "test" };

export default [
  { ignores: ["target", "**/*venv", "**/dist"] },
  js.configs.recommended,
  ...typescript.configs.strictTypeChecked.map((config) => ({ ...config, files: ["**/*.{ts,mts}"] })),
  {
    files: ["**/*.{ts,mts}"],
    languageOptions: { parserOptions },
    rules: { "@typescript-eslint/no-floating-promises": ["error", { allowForKnownSafeCalls: [nodeTest] }] },
  },
  // tsc finds undefined names, and knows those of the browser and of Node.
  { rules: { "no-undef": "off" } },
];
