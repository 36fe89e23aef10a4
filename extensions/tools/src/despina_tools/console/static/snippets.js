// A request as a curl command and as a Python program. Neither holds the key: both read it from the environment.

import { Upload, isObject, write } from "./json.js";

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

const filesIn = (body) => (isObject(body) ? Object.values(body).filter((value) => value instanceof Upload) : []);

function formParts(body) {
  return Object.entries(body).flatMap(([name, value]) => {
    if (value instanceof Upload) return `-F ${quoted(`${name}=@${/[,;"]/.test(value.name) ? JSON.stringify(value.name) : value.name}`)}`;
    return `--form-string ${quoted(`${name}=${typeof value === "string" ? value : write(value)}`)}`;
  });
}

// A form holds only text and files. Beside a list or a null, a file goes into the JSON instead.
function pipedJson(body) {
  const words = Object.entries(body).map(([name, value]) => (value instanceof Upload
    ? `${quoted(`${write(name)}: "data:;base64,`)}"$(base64 < ${quoted(value.name)} | tr -d '\\n')"'"'`
    : quoted(`${write(name)}: ${write(value)}`)));
  return `printf '{%s}' ${words.join(",")} |\n`;
}

export function curl({ url, body, streams, keyed }) {
  const key = keyed ? ['-H "Authorization: Bearer $DESPINA_API_KEY"'] : [];
  const command = (...data) => [`curl ${streams ? "-N " : ""}${quoted(url)}`, ...key, ...data].join(" \\\n  ");
  if (!filesIn(body).length) return command(`--json ${quoted(write(body))}`);
  const nested = Object.values(body).some((value) => value === null || Array.isArray(value) || isObject(value));
  return nested ? pipedJson(body) + command("--json @-") : command(...formParts(body));
}

function pythonValue(value) {
  if (value instanceof Upload) return `data_url(${JSON.stringify(value.name)})`;
  return value === null ? "None" : value === true ? "True" : value === false ? "False" : undefined;
}

export function python({ url, body, streams, keyed }) {
  const files = filesIn(body).length > 0;
  return [
    files && "import base64", keyed && "import os", "import requests", "",
    files && 'def data_url(path):\n    with open(path, "rb") as file:\n        return "data:;base64," + base64.b64encode(file.read()).decode()\n',
    "response = requests.post(",
    `    ${JSON.stringify(url)},`,
    keyed && '    headers={"Authorization": "Bearer " + os.environ["DESPINA_API_KEY"]},',
    `    json=${write(body, pythonValue)},`,
    streams && "    stream=True,",
    ")",
    streams ? "for line in response.iter_lines():\n    print(line.decode())" : "print(response.text)",
  ].filter((line) => line !== false).join("\n");
}
