package despina;

import static despina.CApi.check;
import static despina.CApi.whole;

import com.sun.jna.Native;
import com.sun.jna.Pointer;
import java.nio.ByteBuffer;
import java.time.Duration;
import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicReference;
import java.util.function.Consumer;
import java.util.function.LongUnaryOperator;
import java.util.function.Supplier;

/**
 * A request to one model. It may be changed and sent again once its future has completed, and closed at any time: one
 * that is in flight still runs. Cancelling its future cancels it.
 */
public final class Request implements AutoCloseable {
  private final Server server;
  private final long handle;
  /** The server borrows their memory, so the collector must not free it. */
  private final Map<String, Tensor> inputs = new HashMap<>();
  private Call inFlight;
  private boolean closed;

  Request(Server server, String model, long version) {
    this.server = server;
    handle = CApi.result(request -> CApi.InferenceRequestNew(request, server.handle, model, version));
  }

  /** Adds or replaces an input. Leave its bytes unchanged until the request has ended. */
  public synchronized Request input(String name, Tensor tensor) {
    long[] shape = tensor.shape();
    ByteBuffer data = tensor.data();
    long address = Pointer.nativeValue(Native.getDirectBufferPointer(data));
    if (inputs.containsKey(name)) change(request -> CApi.InferenceRequestRemoveInput(request, name));
    inputs.remove(name);
    change(request -> CApi.InferenceRequestAddInput(request, whole(name), tensor.type().number(), shape, shape.length));
    inputs.put(name, tensor);
    return change(request -> CApi.InferenceRequestAppendInputData(request, name, address, data.remaining(), 0, 0));
  }

  /** Asks for an output. A request that names none gets them all. */
  public Request output(String name) {
    return change(request -> CApi.InferenceRequestAddRequestedOutput(request, whole(name)));
  }

  public Request id(String id) {
    return change(request -> CApi.InferenceRequestSetId(request, whole(id)));
  }

  public Request sequence(long id, boolean start, boolean end) {
    return change(request -> CApi.InferenceRequestSetCorrelationId(request, id)).flags(start, end);
  }

  public Request sequence(String id, boolean start, boolean end) {
    return change(request -> CApi.InferenceRequestSetCorrelationIdString(request, whole(id))).flags(start, end);
  }

  private Request flags(boolean start, boolean end) {
    return change(request -> CApi.InferenceRequestSetFlags(request, (start ? 1 : 0) | (end ? 2 : 0)));
  }

  /** 1 is the highest, and 0 the model's default. */
  public Request priority(long priority) {
    if (priority < 0) throw new IllegalArgumentException("the priority is negative");
    return change(request -> CApi.InferenceRequestSetPriorityUInt64(request, priority));
  }

  /** How long it may wait in the queue. */
  public Request timeout(Duration timeout) {
    if (timeout.isNegative()) throw new IllegalArgumentException("the timeout is negative");
    long microseconds = TimeUnit.MICROSECONDS.convert(timeout);
    return change(request -> CApi.InferenceRequestSetTimeoutMicroseconds(request, microseconds));
  }

  public Request parameter(String key, String value) {
    return change(request -> CApi.InferenceRequestSetStringParameter(request, whole(key), whole(value)));
  }

  public Request parameter(String key, long value) {
    return change(request -> CApi.InferenceRequestSetIntParameter(request, whole(key), value));
  }

  public Request parameter(String key, double value) {
    return change(request -> CApi.InferenceRequestSetDoubleParameter(request, whole(key), value));
  }

  public Request parameter(String key, boolean value) {
    return change(request -> CApi.InferenceRequestSetBoolParameter(request, whole(key), CApi.bool(value)));
  }

  private synchronized Request change(LongUnaryOperator function) {
    if (closed) throw new IllegalStateException("the request is closed");
    if (inFlight != null) throw new IllegalStateException("the request is in flight");
    check(function.applyAsLong(handle));
    return this;
  }

  /** Sends it to a model that answers once. A refusal is thrown here, and a later failure fails the future. */
  public CompletableFuture<Response> infer() {
    var only = new AtomicReference<Response>();
    Consumer<Response> keep = response -> {
      if (only.getAndSet(response) != null) throw new IllegalStateException("the model answers many times; use stream");
    };
    return send(keep, () -> {
      if (only.get() == null) throw new IllegalStateException("the model ended with no response; use stream");
      return only.get();
    });
  }

  /**
   * Sends it to a model that answers any number of times. The consumer runs on the model's thread for callbacks, and a
   * slow one slows the model. If it throws, the request is cancelled and the future fails.
   */
  public CompletableFuture<Void> stream(Consumer<Response> consumer) {
    return send(consumer, () -> null);
  }

  private synchronized <T> CompletableFuture<T> send(Consumer<Response> consumer, Supplier<T> result) {
    Call call = new Call(this, consumer);
    change(request -> call.submit(server.handle, request));
    inFlight = call;
    CompletableFuture<T> future = call.ended.thenApply(nothing -> result.get());
    future.whenComplete((value, failure) -> cancel(call));
    return future;
  }

  /** It does nothing if that call has ended. */
  synchronized void cancel(Call call) {
    if (inFlight == call) CApi.ErrorDelete(CApi.InferenceRequestCancel(handle));
  }

  synchronized void released() {
    inFlight = null;
    if (closed) delete();
  }

  @Override
  public synchronized void close() {
    if (!closed && inFlight == null) delete();
    closed = true;
  }

  private void delete() {
    CApi.InferenceRequestDelete(handle);
    inputs.clear();
  }
}
