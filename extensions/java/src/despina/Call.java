package despina;

import static despina.CApi.check;

import com.sun.jna.CallbackThreadInitializer;
import com.sun.jna.Native;
import com.sun.jna.Pointer;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Collections;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ForkJoinPool;
import java.util.concurrent.atomic.AtomicLong;
import java.util.function.Consumer;

/** One submission of a request: it receives the library's callbacks, which all come on one thread. */
final class Call {
  private static final AtomicLong NUMBERS = new AtomicLong();
  /** By the number that the callbacks carry. */
  private static final Map<Long, Call> OPEN = new ConcurrentHashMap<>();

  private static final CApi.Allocate ALLOCATE =
      (allocator, tensor, size, preferredType, preferredDevice, call, buffer, tag, type, device) -> {
        type.setInt(0, 0);
        device.setLong(0, 0);
        return OPEN.get(call).allocate(size, buffer);
      };
  private static final CApi.Notify RESPOND = (response, flags, call) -> OPEN.get(call).respond(response);
  private static final CApi.Notify RELEASE = (request, flags, call) -> OPEN.remove(call).release();
  private static final long ALLOCATOR;

  static {
    // A daemon, so that it lets the program end, which stays attached to the JVM between callbacks.
    var thread = new CallbackThreadInitializer(true, false, "despina-callbacks");
    List.of(ALLOCATE, RESPOND, RELEASE).forEach(callback -> Native.setCallbackThreadInitializer(callback, thread));
    ALLOCATOR = CApi.result(allocator -> CApi.ResponseAllocatorNew(allocator, ALLOCATE, 0, 0));
  }

  final CompletableFuture<Void> ended = new CompletableFuture<>();

  private final Request request;
  private final Consumer<Response> consumer;
  /** Those of the coming response, in the order of its outputs. */
  private final List<ByteBuffer> buffers = new ArrayList<>();
  private Throwable failure;

  Call(Request request, Consumer<Response> consumer) {
    this.request = request;
    this.consumer = consumer;
  }

  /** Returns the library's error. */
  long submit(long server, long handle) {
    long number = NUMBERS.incrementAndGet();
    check(CApi.InferenceRequestSetResponseCallback(handle, ALLOCATOR, number, RESPOND, number));
    check(CApi.InferenceRequestSetReleaseCallback(handle, RELEASE, number));
    OPEN.put(number, this);
    long error = CApi.ServerInferAsync(server, handle, 0);
    if (error != 0) OPEN.remove(number);
    return error;
  }

  private long allocate(long size, Pointer address) {
    try {
      ByteBuffer buffer = Tensor.allocate(size);
      buffers.add(buffer);
      address.setPointer(0, Native.getDirectBufferPointer(buffer));
      return 0;
    } catch (ArithmeticException | OutOfMemoryError error) {
      return CApi.ErrorNew(InferenceException.Code.UNAVAILABLE.ordinal(), "no buffer of " + size + " bytes: " + error);
    }
  }

  private void respond(long response) {
    if (response == 0) return;
    try {
      if (failure == null) consumer.accept(read(response));
    } catch (Throwable thrown) {
      failure = thrown;
      request.cancel(this);
    } finally {
      CApi.InferenceResponseDelete(response);
      buffers.clear();
    }
  }

  private void release() {
    request.released();
    // On another thread, so that a later stage which blocks does not hold up the model's other responses.
    ForkJoinPool.commonPool().execute(() -> {
      if (failure == null) {
        ended.complete(null);
      } else {
        ended.completeExceptionally(failure);
      }
    });
  }

  private Response read(long response) {
    check(CApi.InferenceResponseError(response));
    long[] name = new long[1], shape = new long[1], rank = new long[1], value = new long[1], unused = new long[1];
    int[] type = new int[1], count = new int[1];
    var outputs = new LinkedHashMap<String, Tensor>();
    for (int index = 0; index < buffers.size(); index++) {
      check(CApi.InferenceResponseOutput(
          response, index, name, type, shape, rank, unused, unused, new int[1], unused, unused));
      long[] sizes = new Pointer(shape[0]).getLongArray(0, (int) rank[0]);
      outputs.put(CApi.text(name[0]), new Tensor(DataType.of(type[0]), buffers.get(index), sizes));
    }
    var parameters = new LinkedHashMap<String, Object>();
    check(CApi.InferenceResponseParameterCount(response, count));
    for (int index = 0; index < count[0]; index++) {
      check(CApi.InferenceResponseParameter(response, index, name, type, value));
      parameters.put(CApi.text(name[0]), parameter(type[0], value[0]));
    }
    check(CApi.InferenceResponseModel(response, name, value));
    String id = CApi.text(CApi.result(text -> CApi.InferenceResponseId(response, text)));
    return new Response(CApi.text(name[0]), value[0], id, Collections.unmodifiableMap(outputs),
        Collections.unmodifiableMap(parameters));
  }

  /** `type` is a TRITONSERVER_ParameterType. */
  private static Object parameter(int type, long value) {
    return switch (type) {
      case 1 -> new Pointer(value).getLong(0);
      case 2 -> new Pointer(value).getByte(0) != 0;
      case 3 -> new Pointer(value).getDouble(0);
      default -> CApi.text(value);
    };
  }
}
