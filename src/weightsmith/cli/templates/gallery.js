// Every value from a file enters the page as a text node. Cards are made a batch at a time, as they scroll into view.
"use strict";
const BATCH = 60;
const byId = (id) => document.getElementById(id);
const models = JSON.parse(byId("models").textContent);
const previews = byId("previews").textContent.split("\n");
const compare = new Intl.Collator(undefined, { numeric: true, sensitivity: "base" }).compare;
const fold = (text) => text.normalize("NFC").toLowerCase();
const ORDERS = {
  name: (a, b) => compare(a.name, b.name),
  path: (a, b) => compare(a.path, b.path),
  largest: (a, b) => b.bytes - a.bytes,
  smallest: (a, b) => a.bytes - b.bytes,
  family: (a, b) => compare(a.family, b.family) || ORDERS.name(a, b),
  kind: (a, b) => compare(a.kind, b.kind) || ORDERS.name(a, b),
};
const sorted = {};
let matches = [];

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

function searchable(model) {
  const { path, kind, family, variant, precision, base, triggers = [], tags = [] } = model;
  return (model.text ??= fold([path, kind, family, variant, precision, base, ...triggers, ...tags.map(([tag]) => tag)].join("\n")));
}

async function copy(text, button) {
  try {
    await navigator.clipboard.writeText(text);
    button.textContent = "Copied";
  } catch {
    // Pages from a plain http:// address have no clipboard API.
    getSelection().selectAllChildren(button.previousSibling);
    button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
  }
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

function triggersOf(model) {
  if (!model.triggers) return null;
  const text = model.triggers.join(", ");
  const button = element("button", { title: "Copy the trigger words", onclick: () => copy(text, button) }, "Copy");
  return element("div", { className: "triggers" }, element("code", {}, text), button);
}

function card(model) {
  const onclick = () => showDetails(model);
  const cover = model.preview
    ? element("img", { className: "cover", src: model.preview, alt: "", loading: "lazy", onclick })
    : element("div", { className: "cover", onclick }, model.kind);
  const facts = element("div", { className: "facts" },
    element("span", { className: "badge" }, model.kind),
    model.family !== "Unknown" && element("span", { className: "badge" }, model.family + (model.alsoFits ? "?" : "")),
    element("span", { className: "muted" }, [model.precision, model.size].filter(Boolean).join(" · ")));
  const body = element("div", { className: "body" },
    element("button", { className: "name", title: model.path, onclick }, model.name),
    facts,
    model.error && element("div", { className: "bad" }, model.error),
    model.belongsIn && element("div", { className: "warn" }, `Belongs in ${model.belongsIn}`),
    model.group && element("div", { className: "warn" }, "Has a duplicate"),
    triggersOf(model));
  return element("article", { className: "card panel" }, cover, body);
}

function tagBar([tag, count], most) {
  const onclick = () => {
    byId("search").value = tag;
    byId("details").close();
    update();
  };
  const bar = element("button", { className: "tag", title: "Search for this tag", onclick },
    element("span", {}, tag), element("span", { className: "muted" }, count));
  bar.style.setProperty("--share", `${(100 * count) / most}%`);
  return bar;
}

function showDetails(model) {
  const copies = models.filter((other) => model.group && other.group === model.group && other !== model);
  const rows = [
    ["Path", model.path], ["Kind", model.kind], ["Family", model.family], ["Also fits", model.alsoFits?.join(", ")],
    ["Variant", model.variant], ["Claimed base", model.base], ["Format", model.format], ["Precision", model.precision],
    ["Size", model.size], ["Triggers", triggersOf(model)], ["Problem", model.error], ["Belongs in", model.belongsIn],
    ...copies.slice(0, BATCH).map((other) => ["Same weights", other.path]),
    ...(model.notes ?? []).map((note) => ["Note", note]),
  ].filter(([, value]) => value);
  const dialog = byId("details");
  dialog.replaceChildren(element("div", {},
    element("div", { className: "top" }, element("h2", {}, model.name), element("button", { onclick: () => dialog.close() }, "Close")),
    model.preview && element("img", { src: model.preview, alt: "" }),
    element("table", {}, ...rows.map(([label, value]) => element("tr", {}, element("th", {}, label), element("td", {}, value)))),
    model.tags && element("h2", {}, "Frequent training tags"),
    ...(model.tags ?? []).map((tag) => tagBar(tag, model.tags[0][1]))));
  dialog.showModal();
}

function showMore() {
  const cards = byId("cards"), shown = cards.childElementCount;
  cards.append(...matches.slice(shown, shown + BATCH).map(card));
  byId("more").hidden = cards.childElementCount === matches.length;
}

function update() {
  const [kind, family, trouble, order] = ["kind", "family", "trouble", "order"].map((id) => byId(id).value);
  const words = fold(byId("search").value).split(/\s+/).filter(Boolean);
  matches = (sorted[order] ??= [...models].sort(ORDERS[order])).filter((model) =>
    (!kind || model.kind === kind) && (!family || model.family === family) && (!trouble || model[trouble]) &&
    words.every((word) => searchable(model).includes(word)));
  if (trouble === "group") matches.sort((a, b) => a.group - b.group);
  byId("count").textContent = `${matches.length.toLocaleString("en")} of ${models.length.toLocaleString("en")}`;
  byId("cards").replaceChildren();
  showMore();
  scrollTo(0, 0);
}

function addChoices(field) {
  const counts = new Map();
  for (const model of models) counts.set(model[field], (counts.get(model[field]) ?? 0) + 1);
  for (const value of [...counts.keys()].sort(compare)) {
    byId(field).append(new Option(`${value} (${counts.get(value).toLocaleString("en")})`, value));
  }
}

models.forEach((model, index) => {
  Object.assign(model, { preview: previews[index], bytes: model.bytes ?? 0, family: model.family ?? "Unknown" });
  model.kind = model.kind.replace("_", " ");
});
addChoices("kind");
addChoices("family");
byId("cards").classList.toggle("plain", !previews.some(Boolean));
byId("controls").oninput = update;
byId("controls").onsubmit = (event) => event.preventDefault();
byId("more").onclick = showMore;
byId("details").onclick = (event) => event.target === event.currentTarget && event.target.close();
new IntersectionObserver(([more]) => more.isIntersecting && showMore(), { rootMargin: "600px" }).observe(byId("more"));
update();
