import despina.DataType;
import despina.InferenceException;
import despina.Request;
import despina.Response;
import despina.Server;
import despina.ServerOptions;
import despina.Tensor;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionException;

/** Uses the library, and prints what it gets, for test_java.py. Its arguments are a repository and a free path. */
public class Checks {
  private static final Tensor X = Tensor.of(new float[] {1, 2, 3}, 3);

  public static void main(String[] arguments) throws Exception {
    var options = new ServerOptions().modelRepository(arguments[0]).modelControl(ServerOptions.ModelControl.EXPLICIT);
    options.startupModel("double").startupModel("count").logInfo(false).exitTimeoutSeconds(600);
    CompletableFuture<Response> last;
    try (var server = new Server(options)) {
      answers(server);
      streams(server);
      failures(server, Path.of(arguments[1]));
      show("ready", List.of(server.isReady(), server.isReady("count", 1), server.isReady("onnx", Server.LATEST)));
      show("config", server.config("count", Server.LATEST));
      show("metrics", server.metrics().contains("nv_inference_count{model=\"double\""));
      try (Request request = server.request("double").input("x", X)) {
        last = request.infer();
      }
    }
    show("after closing", Arrays.toString(last.join().output("y").floats()));

    // This one is left running, which must not keep the program from ending.
    var again = new Server(new ServerOptions().modelRepository(arguments[0]).logInfo(false)
        .modelControl(ServerOptions.ModelControl.EXPLICIT));
    again.load("onnx");
    Response response = again.request("onnx").input("x", Tensor.of(new float[] {1, 2, 3, 4}, 1, 4)).infer().join();
    show("started again", Arrays.toString(response.output("y").shape()));
  }

  private static void answers(Server server) {
    try (Request request = server.request("double").id("é").input("x", X).timeout(Duration.ofHours(1))) {
      request.input("text", Tensor.of(new String[] {"straße", ""}, 2)).sequence(7, true, false).priority(1);
      request.parameter("a", "é").parameter("b", -3).parameter("c", 0.5).parameter("d", true);
      Response response = request.infer().join();
      show("origin", response.model() + " " + response.version() + " " + response.id());
      show("seen", response.output("seen").strings());
      // A later stage may send the request again, and wait for it.
      Tensor y = request.output("y").infer()
          .thenApply(first -> request.input("x", first.output("y")).infer().join().output("y")).join();
      show("twice", Arrays.toString(y.floats()));
    }
  }

  private static void streams(Server server) {
    var numbers = new ArrayList<Integer>();
    try (Request request = server.request("count").input("count", Tensor.of(new int[] {4}, 1))) {
      request.stream(response -> numbers.add(response.output("number").ints()[0])).join();
      show("stream", numbers);
      fails("a consumer's fault", () -> request.stream(response -> response.output("absent")).join());
      fails("a stream through infer", () -> request.infer().join());
    }
  }

  private static void failures(Server server, Path held) throws Exception {
    fails("an unknown model", () -> server.request("absent"));
    fails("a zero in a name", () -> server.request("double\0other"));
    fails("a heap buffer", () -> new Tensor(DataType.UINT8, ByteBuffer.allocate(4), 4));
    fails("a big-endian buffer", () -> new Tensor(DataType.FP32, ByteBuffer.allocateDirect(4), 1));
    Request request = server.request("double");
    fails("no input", request::infer);
    fails("a model's error", () -> request.input("x", X).parameter("fail", true).infer().join());
    CompletableFuture<Response> future = request.parameter("hold", held.toString()).infer();
    while (!Files.exists(held)) Thread.sleep(5);
    fails("a change in flight", () -> request.id("other"));
    // The model answers nothing else until it sees this.
    future.cancel(true);
    request.close();
    fails("a closed request", request::infer);
  }

  private static void show(String title, Object value) {
    System.out.writeBytes((title + ": " + value + "\n").getBytes(java.nio.charset.StandardCharsets.UTF_8));
    System.out.flush();
  }

  private static void fails(String title, Runnable action) {
    try {
      action.run();
      show(title, "no failure");
    } catch (RuntimeException thrown) {
      Throwable cause = thrown instanceof CompletionException ? thrown.getCause() : thrown;
      String kind = cause instanceof InferenceException known ? known.code().name() : cause.getClass().getSimpleName();
      show(title, (cause == thrown ? "" : "later ") + kind);
    }
  }
}
