// A view is a signature, a picked op or null, and a filter. This keeps it in the address, after the #.

function viewOf(hash) {
  const asked = new URLSearchParams(hash.slice(1));
  const op = (/^\d+$/.test(asked.get("op")) && ops[+asked.get("op")]) || null;
  const named = signatures.find((signature) => signature.key === asked.get("signature"));
  return { signature: op ? signatures[op.signature] : named ?? signatures[0], op, filter: asked.get("filter") ?? "" };
}

function hashOf({ signature, op, filter }) {
  const parts = new URLSearchParams();
  if (op) parts.set("op", op.number);
  else if (signature.key !== null) parts.set("signature", signature.key);
  if (filter) parts.set("filter", filter);
  return `#${parts}`;
}

const linkToOp = (op, ...children) => html("a", { href: hashOf({ op }) }, children);
const linkToFilter = (signature, filter, ...children) => html("a", { href: hashOf({ signature, filter }) }, children);
const opLink = (op) => linkToOp(op, `${op.op} #${op.number}`);

// Browsers refuse to change the address many times a second, as a held key would. So small steps wait their turn.
const address = {
  PAUSE: 120, // ms
  waiting: null,
  timer: null,

  // A step that Back undoes.
  push(view) {
    this.flush();
    if (hashOf(view) !== (location.hash || "#")) history.pushState(null, "", hashOf(view));
  },

  replace(view) {
    this.waiting = view;
    this.timer ??= setTimeout(() => this.flush(), this.PAUSE);
  },

  flush() {
    if (this.waiting) history.replaceState(null, "", hashOf(this.waiting));
    this.forget();
  },

  forget() {
    clearTimeout(this.timer);
    this.waiting = this.timer = null;
  },
};
