// The gateway makes policy-fields.js from its table of policy keys.

export const POLICY_FIELDS: { name: string; label: string; hint: string; help: string; kind: string }[];
