// What a model takes and gives, as the predict route sees it, and in plain words.

import { breakable, html } from "./dom.js";

const NOUNS = {
  text: ["text", "texts"], json: ["a JSON value", "JSON values"], file: ["a file", "files"], image: ["a picture", "pictures"],
  audio: ["a recording", "recordings"], boolean: ["true or false", "values of true or false"],
  integer: ["a whole number", "whole numbers"], number: ["a number", "numbers"],
};

function kindOf(datatype, plain) {
  if (datatype !== "BYTES") return datatype === "BOOL" ? "boolean" : datatype.includes("INT") ? "integer" : "number";
  if (plain.encoding === "file") return /^(image|audio)\//.exec(plain.media_type)?.[1] ?? "file";
  return plain.encoding === "json" ? "json" : "text";
}

function slot({ name, datatype, shape }, config, described) {
  const plain = described && Object.hasOwn(described, name) ? described[name] : {};
  const sizes = shape.slice(config.max_batch_size > 0 ? 1 : 0);
  return {
    name, datatype, shape, plain,
    dims: sizes.length === 1 && sizes[0] === 1 ? [] : sizes,
    kind: kindOf(datatype, plain),
    about: plain.description ?? plain.schema?.description,
  };
}

// The server turns a picture into a tensor of such a shape.
function holdsPicture({ datatype, dims }) {
  const plane = dims.length === 4 ? dims.slice(1) : dims;
  return datatype !== "BYTES" && plane.length === 3 && [plane[0], plane[2]].some((size) => [1, 3, 4].includes(size));
}

// An input whose features all have names is a field for each of them.
export function inputsOf({ inputs, properties = {} }, config) {
  const fields = inputs.flatMap((tensor) => {
    const input = slot(tensor, config, properties.plain?.inputs);
    input.optional = config.input.some((entry) => entry.name === tensor.name && entry.optional);
    const features = Object.hasOwn(properties.features ?? {}, tensor.name) ? properties.features[tensor.name] : [];
    if (features.length && features.every(({ name }) => name) && features.some(({ name }, index) => name !== String(index))) {
      return features.map(({ name, categories }) =>
        ({ ...input, name, dims: [], shape: null, plain: {}, choices: categories?.length ? categories : null, feature: true }));
    }
    const octets = input.datatype === "UINT8" && String(input.dims) === "-1";
    const anyBytes = input.datatype === "BYTES" && !input.plain.encoding;
    const grey = input.datatype !== "BYTES" && input.dims.length === 2;
    return {
      ...input,
      choices: input.dims.length ? null : input.plain.schema?.enum,
      picture: holdsPicture(input),
      coded: features.some(({ categories }) => categories?.length),
      takesFile: octets || anyBytes || grey || holdsPicture(input) || input.plain.encoding === "file",
    };
  });
  return [...new Map(fields.map((field) => [field.name, field])).values()];
}

export const outputsOf = ({ outputs, properties = {} }, config, labelled) =>
  outputs.map((tensor) => ({ ...slot(tensor, config, properties.plain?.outputs), labelled: labelled.has(tensor.name) }));

export function inWords({ kind, dims, choices, labelled, picture, optional }) {
  const [one, many] = NOUNS[kind];
  const sizes = dims.map((size) => (size < 0 ? "any" : size)).join(" × ");
  let words = dims.length === 0 ? one : sizes === "any" ? `a list of ${many}` : `${sizes} ${many}`;
  if (picture) words = `a picture, or ${words}`;
  if (choices) words = choices.length > 6 ? `one of ${choices.length} choices` : `one of ${choices.join(", ")}`;
  if (labelled) words = "a score for each label";
  return optional ? `${words}, optional` : words;
}

export function signature(inputs, outputs) {
  const side = (title, slots) => html("div", {}, html("h3", {}, title), html("ul", {}, slots.map((each) =>
    html("li", {}, html("code", {}, breakable(each.name)), `: ${inWords(each)}${each.about ? `. ${each.about}` : ""} `,
      each.shape && html("small", {}, `${each.datatype} [${each.shape.join(", ")}]`)))));
  return html("div", { class: "signature" }, side("Takes", inputs), side("Gives", outputs));
}
