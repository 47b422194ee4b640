// Throughput and latency, from the differences between successive scrapes of /metrics.

const KEPT_SCRAPES = 61;
const RATE_SCRAPES = 3;
const SAMPLE = /^(\S+)\{model_name="((?:[^"\\]|\\.)*)"\} (\S+)$/gm;
const TOKENS = "vllm:generation_tokens_total";

const scrapes = [];

export function addScrape(text) {
  const values = new Map();
  for (const [, name, escaped, value] of text.matchAll(SAMPLE)) {
    const model = escaped.replace(/\\(.)/g, (_, character) => (character === "n" ? "\n" : character));
    values.set(`${name} ${model}`, Number(value));
  }
  scrapes.push({ seconds: performance.now() / 1000, values });
  if (scrapes.length > KEPT_SCRAPES) scrapes.shift();
}

// Counters start again from 0 with the server.
const growth = (key, from, to) => Math.max(0, to.values.get(key) - from.values.get(key)) || 0;

// Tokens a second at each of the last scrapes, oldest first.
export function throughput(model) {
  const rates = scrapes.slice(1).map((to, index) => {
    const from = scrapes[Math.max(0, index + 1 - RATE_SCRAPES)];
    return growth(`${TOKENS} ${model}`, from, to) / (to.seconds - from.seconds);
  });
  return [...Array(KEPT_SCRAPES - 1 - rates.length).fill(0), ...rates];
}

// Over the kept scrapes. NaN if the histogram has seen nothing in that time.
export function meanSeconds(histogram, model) {
  if (!scrapes.length) return NaN;
  const grown = (part) => growth(`${histogram}_${part} ${model}`, scrapes[0], scrapes.at(-1));
  return grown("sum") / grown("count");
}
