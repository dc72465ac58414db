import js from "@eslint/js";

// tsc finds undefined names, and knows those of the browser and of Node.
export default [{ ignores: ["target", "**/*venv"] }, js.configs.recommended, { rules: { "no-undef": "off" } }];
