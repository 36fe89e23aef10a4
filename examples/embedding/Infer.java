import despina.Server;
import despina.ServerOptions;
import despina.ServerOptions.ModelControl;
import despina.Tensor;

/** Converts temperatures through the Java library. Its argument is a repository that has `fahrenheit`. */
public class Infer {
  public static void main(String[] arguments) {
    try (var options = new ServerOptions().modelRepository(arguments[0]).modelControl(ModelControl.EXPLICIT);
        var server = new Server(options)) {
      server.load("fahrenheit");
      try (var request = server.request("fahrenheit").input("celsius", Tensor.of(new float[] {20, 100}, 2, 1))) {
        float[] degrees = request.infer().join().output("fahrenheit").floats();
        System.out.printf("%.0f %.0f%n", degrees[0], degrees[1]);
      }
    }
  }
}
