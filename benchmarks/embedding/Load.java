import despina.Request;
import despina.Server;
import despina.ServerOptions;
import despina.Tensor;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.FloatBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayDeque;
import java.util.Scanner;
import java.util.concurrent.CompletableFuture;

/** load.c, through the Java library. It takes the same arguments and the same lines. */
public class Load {
  public static void main(String[] arguments) throws Exception {
    byte[] file = Files.readAllBytes(Path.of(arguments[3]));
    FloatBuffer samples = ByteBuffer.wrap(file).order(ByteOrder.nativeOrder()).asFloatBuffer();
    int width = Integer.parseInt(arguments[4]);
    int concurrency = Integer.parseInt(arguments[5]);
    int rows = samples.capacity() / (2 * width);
    try (var options = new ServerOptions().modelRepository(arguments[0]).logInfo(false);
        var server = new Server(options)) {
      for (var lines = new Scanner(System.in); lines.hasNext(); ) {
        long most = Long.parseLong(lines.next());
        double seconds = Double.parseDouble(lines.next());
        long started = System.nanoTime();
        var waiting = new ArrayDeque<CompletableFuture<Void>>();
        int sent = 0;
        for (; sent < most && System.nanoTime() - started < seconds * 1e9; sent++) {
          if (waiting.size() == concurrency) waiting.remove().join();
          int row = sent % rows * 2 * width;
          float[] x = new float[width];
          samples.get(row, x);
          try (Request request = server.request(arguments[2]).id("" + sent).input("x", Tensor.of(x, 1, width))) {
            FloatBuffer right = samples.slice(row + width, width);
            waiting.add(request.infer().thenAccept(response -> check(response.output("y").floats(), right)));
          }
        }
        waiting.forEach(CompletableFuture::join);
        System.out.println(sent + " " + (System.nanoTime() - started) / 1e9 + " " + residentBytes());
      }
    }
  }

  private static void check(float[] y, FloatBuffer right) {
    for (int column = 0; column < right.capacity(); column++) {
      if (!(Math.abs(y[column] - right.get(column)) < 1e-3)) throw new AssertionError("a wrong answer");
    }
  }

  private static long residentBytes() throws Exception {
    for (String line : Files.readAllLines(Path.of("/proc/self/status"))) {
      if (line.startsWith("VmRSS:")) return 1024 * Long.parseLong(line.split("\\s+")[1]);
    }
    throw new AssertionError("no VmRSS");
  }
}
