package despina;

import com.sun.jna.Callback;
import com.sun.jna.FunctionMapper;
import com.sun.jna.Library;
import com.sun.jna.Native;
import com.sun.jna.NativeLibrary;
import com.sun.jna.Pointer;
import java.nio.charset.StandardCharsets;
import java.util.Map;
import java.util.function.ToLongFunction;

/**
 * The C API's functions, without their prefix. A pointer is a long, a bool is a byte, and a result comes in an array of
 * one. Most return an error, for {@link #check}.
 */
final class CApi {
  static {
    FunctionMapper prefixed = (library, method) -> "TRITONSERVER_" + method.getName();
    var options = Map.of(Library.OPTION_FUNCTION_MAPPER, prefixed, Library.OPTION_STRING_ENCODING, "UTF-8");
    Native.register(CApi.class, NativeLibrary.getInstance("tritonserver", options));
  }

  private CApi() {}

  interface Allocate extends Callback {
    long invoke(long allocator, long tensor, long size, int preferredType, long preferredDevice, long call,
        Pointer buffer, Pointer tag, Pointer type, Pointer device);
  }

  /** That for a response, and that for a request's release. */
  interface Notify extends Callback {
    void invoke(long object, int flags, long call);
  }

  static void check(long error) {
    if (error != 0) throw exception(error);
  }

  /** Deletes the error. */
  static InferenceException exception(long error) {
    var code = InferenceException.Code.values()[ErrorCode(error)];
    var exception = new InferenceException(code, text(ErrorMessage(error)));
    ErrorDelete(error);
    return exception;
  }

  /** Calls a function whose result is a pointer. */
  static long result(ToLongFunction<long[]> function) {
    long[] result = new long[1];
    check(function.applyAsLong(result));
    return result[0];
  }

  static String text(long pointer) {
    return new Pointer(pointer).getString(0, StandardCharsets.UTF_8.name());
  }

  /** C would end the string at its first zero, and so name something else. */
  static String whole(String text) {
    if (text.indexOf(0) >= 0) throw new IllegalArgumentException("a name or a value holds the character U+0000");
    return text;
  }

  static byte bool(boolean value) {
    return (byte) (value ? 1 : 0);
  }

  static native long ErrorNew(int code, String message);
  static native int ErrorCode(long error);
  static native long ErrorMessage(long error);
  static native void ErrorDelete(long error);
  static native long MessageSerializeToJson(long message, long[] json, long[] size);
  static native long MessageDelete(long message);
  static native long MetricsFormatted(long metrics, int format, long[] text, long[] size);
  static native long MetricsDelete(long metrics);

  static native long ServerOptionsNew(long[] options);
  static native long ServerOptionsDelete(long options);
  static native long ServerOptionsSetModelRepositoryPath(long options, String path);
  static native long ServerOptionsSetModelControlMode(long options, int mode);
  static native long ServerOptionsSetStartupModel(long options, String model);
  static native long ServerOptionsSetStrictModelConfig(long options, byte strict);
  static native long ServerOptionsSetExitOnError(long options, byte enabled);
  static native long ServerOptionsSetExitTimeout(long options, int seconds);
  static native long ServerOptionsSetBackendConfig(long options, String backend, String key, String value);
  static native long ServerOptionsSetLogFile(long options, String path);
  static native long ServerOptionsSetLogInfo(long options, byte enabled);

  static native long ServerNew(long[] server, long options);
  static native long ServerDelete(long server);
  static native long ServerIsReady(long server, byte[] ready);
  static native long ServerMetadata(long server, long[] message);
  static native long ServerMetrics(long server, long[] metrics);
  static native long ServerModelIsReady(long server, String model, long version, byte[] ready);
  static native long ServerModelMetadata(long server, String model, long version, long[] message);
  static native long ServerModelConfig(long server, String model, long version, int configVersion, long[] message);
  static native long ServerModelStatistics(long server, String model, long version, long[] message);
  static native long ServerModelIndex(long server, int flags, long[] message);
  static native long ServerLoadModel(long server, String model);
  static native long ServerUnloadModel(long server, String model);
  static native long ServerPollModelRepository(long server);
  static native long ServerInferAsync(long server, long request, long trace);

  static native long ResponseAllocatorNew(long[] allocator, Allocate allocate, long release, long start);

  static native long InferenceRequestNew(long[] request, long server, String model, long version);
  static native long InferenceRequestDelete(long request);
  static native long InferenceRequestSetId(long request, String id);
  static native long InferenceRequestSetFlags(long request, int flags);
  static native long InferenceRequestSetCorrelationId(long request, long id);
  static native long InferenceRequestSetCorrelationIdString(long request, String id);
  static native long InferenceRequestSetPriorityUInt64(long request, long priority);
  static native long InferenceRequestSetTimeoutMicroseconds(long request, long timeout);
  static native long InferenceRequestSetStringParameter(long request, String key, String value);
  static native long InferenceRequestSetIntParameter(long request, String key, long value);
  static native long InferenceRequestSetBoolParameter(long request, String key, byte value);
  static native long InferenceRequestSetDoubleParameter(long request, String key, double value);
  static native long InferenceRequestAddInput(long request, String name, int datatype, long[] shape, long rank);
  static native long InferenceRequestAppendInputData(
      long request, String name, long data, long size, int memoryType, long device);
  static native long InferenceRequestRemoveInput(long request, String name);
  static native long InferenceRequestAddRequestedOutput(long request, String name);
  static native long InferenceRequestSetResponseCallback(
      long request, long allocator, long allocatorCall, Notify complete, long call);
  static native long InferenceRequestSetReleaseCallback(long request, Notify release, long call);
  static native long InferenceRequestCancel(long request);

  static native long InferenceResponseDelete(long response);
  static native long InferenceResponseError(long response);
  static native long InferenceResponseModel(long response, long[] model, long[] version);
  static native long InferenceResponseId(long response, long[] id);
  static native long InferenceResponseOutput(long response, int index, long[] name, int[] datatype, long[] shape,
      long[] rank, long[] data, long[] size, int[] memoryType, long[] device, long[] tag);
  static native long InferenceResponseParameterCount(long response, int[] count);
  static native long InferenceResponseParameter(long response, int index, long[] name, int[] type, long[] value);
}
