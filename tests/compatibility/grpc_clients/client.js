// Calls the server at argv[2] with @grpc/grpc-js, and exits with 1 at the first wrong answer. argv[3] is its .proto.
const assert = require("node:assert");
const path = require("node:path");
const { promisify } = require("node:util");
const grpc = require("@grpc/grpc-js");
const loader = require("@grpc/proto-loader");

const [address, proto] = process.argv.slice(2);
const definition = loader.loadSync(proto, { keepCase: true, includeDirs: [path.dirname(proto)] });
const Service = grpc.loadPackageDefinition(definition).inference.GRPCInferenceService;

function request(size, model_name = "echo") {
  const tensor = Buffer.from(Float32Array.from({ length: size }, (_, index) => index).buffer);
  return { model_name, inputs: [{ name: "x", datatype: "FP32", shape: [size] }], raw_input_contents: [tensor] };
}

function check(response, sent) {
  assert.ok(response.raw_output_contents[0].equals(sent.raw_input_contents[0]));
}

async function exercise(options) {
  const client = new Service(address, grpc.credentials.createInsecure(), {
    "grpc.max_receive_message_length": -1,
    ...options,
  });
  const infer = promisify(client.ModelInfer.bind(client));
  const requests = [1, 150528, 16, 2000000, ...Array(200).keys()].map((size) => request(size + 1));
  // Every deadline differs, so the table of headers keeps changing.
  await Promise.all(
    requests.map(async (sent, index) => check(await infer(sent, { deadline: Date.now() + 200000 + 7 * index }), sent)),
  );
  await assert.rejects(infer(request(1, "nöne")), { code: grpc.status.NOT_FOUND, details: /nöne/ });
  await assert.rejects(infer(request(1, "slow"), { deadline: Date.now() + 50 }), {
    code: grpc.status.DEADLINE_EXCEEDED,
  });

  const stream = client.ModelStreamInfer();
  requests.forEach((sent) => stream.write(sent));
  stream.end();
  let count = 0;
  for await (const response of stream) check(response.infer_response, requests[count++]);
  assert.equal(count, requests.length);
  client.close();
}

(async () => {
  await exercise({});
  await exercise({ "grpc.default_compression_algorithm": grpc.compressionAlgorithms.gzip });
  console.log("all answers were right");
})();
