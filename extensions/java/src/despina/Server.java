package despina;

import static despina.CApi.check;
import static despina.CApi.whole;

import java.util.function.ToLongFunction;

/** An inference server in this process. Any thread may use it. A failure is an {@link InferenceException}. */
public final class Server implements AutoCloseable {
  /** The version that lets the server choose. */
  public static final long LATEST = -1;

  /** The library refuses a handle that has been deleted, so closing needs no lock here. */
  final long handle;

  /** Returns once the first models have loaded. */
  public Server(ServerOptions options) {
    handle = CApi.result(server -> CApi.ServerNew(server, options.handle));
  }

  public Request request(String model) {
    return request(model, LATEST);
  }

  public Request request(String model, long version) {
    return new Request(this, whole(model), version);
  }

  public boolean isReady() {
    byte[] ready = new byte[1];
    check(CApi.ServerIsReady(handle, ready));
    return ready[0] != 0;
  }

  public boolean isReady(String model, long version) {
    byte[] ready = new byte[1];
    check(CApi.ServerModelIsReady(handle, whole(model), version, ready));
    return ready[0] != 0;
  }

  /** Loads or reloads a model, in EXPLICIT mode, and waits for it. */
  public void load(String model) {
    check(CApi.ServerLoadModel(handle, whole(model)));
  }

  public void unload(String model) {
    check(CApi.ServerUnloadModel(handle, whole(model)));
  }

  /** Looks for changes, in POLL mode, and waits for the loads. */
  public void poll() {
    check(CApi.ServerPollModelRepository(handle));
  }

  /** This and the next four return the JSON of the HTTP routes. */
  public String metadata() {
    return json(message -> CApi.ServerMetadata(handle, message));
  }

  public String metadata(String model, long version) {
    return json(message -> CApi.ServerModelMetadata(handle, whole(model), version, message));
  }

  public String config(String model, long version) {
    return json(message -> CApi.ServerModelConfig(handle, whole(model), version, 1, message));
  }

  public String statistics(String model, long version) {
    return json(message -> CApi.ServerModelStatistics(handle, whole(model), version, message));
  }

  public String index() {
    return json(message -> CApi.ServerModelIndex(handle, 0, message));
  }

  /** In Prometheus's text format. */
  public String metrics() {
    long metrics = CApi.result(made -> CApi.ServerMetrics(handle, made));
    try {
      return CApi.text(CApi.result(text -> CApi.MetricsFormatted(metrics, 0, text, new long[1])));
    } finally {
      CApi.MetricsDelete(metrics);
    }
  }

  private static String json(ToLongFunction<long[]> question) {
    long message = CApi.result(question);
    try {
      return CApi.text(CApi.result(json -> CApi.MessageSerializeToJson(message, json, new long[1])));
    } finally {
      CApi.MessageDelete(message);
    }
  }

  /** Finishes the accepted requests, and unloads the models. */
  @Override
  public void close() {
    check(CApi.ServerDelete(handle));
  }
}
