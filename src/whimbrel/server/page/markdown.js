// Renders the Markdown that models write. It builds nodes and never parses HTML, so tags stay text.
// Links go only to the web or to mail, and an image becomes a link, so nothing is fetched.

const MAX_DEPTH = 12; // what is nested deeper stays text

function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

// Spans. Lengths are bounded, so that a run of unclosed marks does not take quadratic time.

const SPAN = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<!`)(?<ticks>`+)(?!`)(?<code>.{1,2000}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]*)\]\((?<target>(?:[^\s()]|\([^\s()]*\))+)(?: "[^"]{0,200}")?\)/,
    /\b(?<address>https?:\/\/[^\s<>"`]{0,2000}[\w/=#])/,
    /\*\*(?=\S)(?<strong>.{1,2000}?)(?<=\S)\*\*(?!\*)/,
    /\b__(?=\S)(?<underscoredStrong>.{1,2000}?)(?<=\S)__\b/,
    /(?<![\w*])\*(?=[^\s*])(?<em>.{1,2000}?)(?<=[^\s*]|\*\*)\*(?![\w*])/,
    /\b_(?=[^\s_])(?<underscoredEm>.{1,2000}?)(?<=\S)_\b/,
    /~~(?=\S)(?<struck>.{1,2000}?)(?<=\S)~~/,
  ].map((pattern) => pattern.source).join("|"),
  "gs",
);

function spans(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(SPAN)) {
    nodes.push(text.slice(end, match.index), span(match, depth + 1));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

function span({ 0: source, groups: found }, depth) {
  const wrap = (tag, inner) => inner && element(tag, {}, spans(inner, depth));
  if (found.code) return element("code", {}, [found.code]);
  if (found.address) return link(found.address, [found.address]);
  if (found.target) return link(found.target, spans(found.label || found.target, depth)) ?? source;
  return (
    found.escaped ??
    wrap("strong", found.strong ?? found.underscoredStrong) ??
    wrap("em", found.em ?? found.underscoredEm) ??
    wrap("s", found.struck)
  );
}

function link(href, children) {
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return null;
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, children);
}

// Blocks. Each reader takes its lines from the front of a `Lines`, and returns a node.

const FENCE = /^( *)(`{3,}(?!.*`)|~{3,}) *(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|) *(?:\| *)?:?-+:? *(?:\| *:?-+:? *)*\|?$/;

class Lines {
  constructor(lines) {
    this.lines = lines;
    this.index = 0;
  }
  peek(ahead = 0) {
    return this.lines[this.index + ahead];
  }
  take() {
    return this.lines[this.index++];
  }
  takeWhile(accepts) {
    const taken = [];
    while (this.peek() !== undefined && accepts(this.peek())) taken.push(this.take());
    return taken;
  }
}

const isBlank = (line) => !line.trim();
const indentOf = (line) => line.search(/[^ ]|$/);
const outdent = (line, width) => line.slice(Math.min(width, indentOf(line)));

function renderMarkdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

function blocks(source, depth) {
  if (depth > MAX_DEPTH) return [element("p", {}, [source.join("\n")])];
  const [lines, nodes] = [new Lines(source), []];
  for (lines.takeWhile(isBlank); lines.peek() !== undefined; lines.takeWhile(isBlank)) {
    nodes.push((readerFor(lines) ?? paragraph)(lines, depth + 1));
  }
  return nodes;
}

function readerFor(lines) {
  const line = lines.peek();
  if (FENCE.test(line)) return codeBlock;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return rule;
  if (QUOTE.test(line)) return quote;
  if (ITEM.test(line)) return list;
  if (line.includes("|") && TABLE_RULE.test(lines.peek(1)?.trim() ?? "")) return table;
  return null;
}

function paragraph(lines) {
  const text = lines.takeWhile((line) => !isBlank(line) && !readerFor(lines)).join("\n");
  return element("p", {}, spans(text.trim()));
}

// A fence that is still open, as while an answer streams, runs to the end.
function codeBlock(lines) {
  const [, indent, fence, language] = lines.take().match(FENCE);
  const closing = new RegExp(`^ {0,${indent.length + 3}}${fence[0]}{${fence.length},}\\s*$`);
  const code = lines.takeWhile((line) => !closing.test(line)).map((it) => outdent(it, indent.length));
  lines.take();
  const copy = element("button", { className: "copy", hidden: !navigator.clipboard }, ["Copy"]);
  return element("figure", {}, [
    element("figcaption", {}, [element("span", {}, [language]), copy]),
    element("pre", {}, [code.join("\n")]),
  ]);
}

function heading(lines) {
  const [, marks, text] = lines.take().match(HEADING);
  return element(`h${Math.min(6, marks.length + 2)}`, {}, spans(text)); // the page has h1 and h2
}

function rule(lines) {
  lines.take();
  return element("hr");
}

function quote(lines, depth) {
  const quoted = lines.takeWhile((line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
  return element("blockquote", {}, blocks(quoted, depth));
}

// An item holds the lines that are indented further than its marker.
function list(lines, depth) {
  const start = lines.peek().match(ITEM)[2];
  const node = start ? element("ol", { start }) : element("ul");
  for (;;) {
    const [marker, indent, number] = lines.peek()?.match(ITEM) ?? [];
    if (!marker || !number !== !start || RULE.test(lines.peek())) return node;
    const first = lines.take().slice(marker.length);
    const rest = lines.takeWhile((line) => isBlank(line) || indentOf(line) > indent.length + 1);
    const inner = [first, ...rest.map((line) => outdent(line, marker.length))];
    node.append(element("li", {}, blocks(inner, depth)));
  }
}

function table(lines) {
  const cells = (line) => line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  const header = lines.take();
  const sides = cells(lines.take()).map((it) => it.trim().replace(/-+/, "-"));
  const cell = (tag, text, column) => {
    const className = { "-:": "right", ":-:": "center" }[sides[column]] ?? "";
    return element(tag, { className }, spans(text.trim().replaceAll("\\|", "|")));
  };
  const row = (tag, line) => element("tr", {}, cells(line).map((it, at) => cell(tag, it, at)));
  const body = lines.takeWhile((line) => line.includes("|")).map((line) => row("td", line));
  return element("table", {}, [row("th", header), ...body]);
}
