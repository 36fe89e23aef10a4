/* Goes through the C API, and prints every result and callback. Despina and Triton must print the same.
 *
 * Usage: tour REPOSITORY SECOND_REPOSITORY BACKENDS HELD_FILE. Errors are shown by their codes, since the words differ.
 */
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "triton/core/tritonserver.h"

#define T(name) TRITONSERVER_##name
#define SHOW(call) show(#call, T(call))
#define MUST(call) \
  if (T(call)) exit((fprintf(stderr, "line %d failed\n", __LINE__), 1))

static T(Server)* server;
static T(ResponseAllocator)* allocator;
static sem_t ended, released;
static pthread_t main_thread;
static const char* failing_output = "";
static bool shows_release = true;
static const float x[] = {1, 2, 3};

static void show(const char* call, T(Error)* error) {
  printf("%.*s: %s\n", (int)strcspn(call, "("), call, error ? T(ErrorCodeString)(error) : "ok");
  if (error) fprintf(stderr, "%s: %s\n", call, T(ErrorMessage)(error));
  if (error) T(ErrorDelete)(error);
}

static const char* thread(void) { return pthread_equal(pthread_self(), main_thread) ? "caller" : "server"; }

static T(Error)* on_start(T(ResponseAllocator)* given, void* userp) {
  printf("  start %d %s\n", given == allocator, (char*)userp);
  return NULL;
}

static T(Error)* on_alloc(
    T(ResponseAllocator)* given, const char* tensor, size_t size, T(MemoryType) preferred, int64_t device, void* userp,
    void** buffer, void** tag, T(MemoryType)* actual, int64_t* actual_device) {
  printf("  alloc %d %s %zu %s:%ld %s, on %s\n", given == allocator, tensor, size, T(MemoryTypeString)(preferred),
         device, (char*)userp, thread());
  if (!strcmp(tensor, failing_output)) return T(ErrorNew)(T(ERROR_UNAVAILABLE), "no room");
  *buffer = size ? malloc(size) : NULL;
  *tag = size ? strdup(tensor) : NULL;
  *actual = T(MEMORY_CPU_PINNED);
  *actual_device = 0;
  return NULL;
}

static T(Error)* on_free(
    T(ResponseAllocator)* given, void* buffer, void* tag, size_t size, T(MemoryType) type, int64_t device) {
  printf("  free %d %s %zu %s:%ld\n", given == allocator, (char*)tag, size, T(MemoryTypeString)(type), device);
  free(buffer);
  free(tag);
  return NULL;
}

static void show_output(T(InferenceResponse)* response, uint32_t index) {
  const char *name, *label;
  T(DataType) datatype;
  const int64_t* shape;
  uint64_t rank;
  const void* data;
  size_t size;
  T(MemoryType) type;
  int64_t device;
  void* tag;
  MUST(InferenceResponseOutput(response, index, &name, &datatype, &shape, &rank, &data, &size, &type, &device, &tag));
  printf("    %s %s [%ld] of rank %lu in %s, tag %s:", name, T(DataTypeString)(datatype), shape[0], rank,
         T(MemoryTypeString)(type), tag ? (char*)tag : "none");
  for (size_t at = 0; datatype == T(TYPE_FP32) && at < size / 4; at++) printf(" %g", ((const float*)data)[at]);
  if (datatype == T(TYPE_INT32)) printf(" %d", *(const int32_t*)data);
  uint32_t length;
  for (size_t at = 0; datatype == T(TYPE_BYTES) && at < size; at += 4 + length) {
    memcpy(&length, (const char*)data + at, 4);
    printf(" <%.*s>", (int)length, (const char*)data + at + 4);
  }
  for (size_t class_index = 1; class_index < 3; class_index++) {
    MUST(InferenceResponseOutputClassificationLabel(response, index, class_index, &label));
    printf(", label %s", label ? label : "none");
  }
  printf("\n");
}

static void on_response(T(InferenceResponse)* response, uint32_t flags, void* userp) {
  printf("  response %s, flags %u, %s, on %s\n", response ? "given" : "null", flags, (char*)userp, thread());
  if (response) {
    const char *model, *id;
    int64_t version;
    uint32_t outputs, parameters;
    MUST(InferenceResponseModel(response, &model, &version));
    MUST(InferenceResponseId(response, &id));
    MUST(InferenceResponseParameterCount(response, &parameters));
    printf("    from %s %ld, id '%s', %u parameters\n", model, version, id, parameters);
    T(Error)* error = T(InferenceResponseError)(response);
    MUST(InferenceResponseOutputCount(response, &outputs));
    for (uint32_t index = 0; !error && index < outputs; index++) show_output(response, index);
    show("    error", error);
    MUST(InferenceResponseDelete(response));
  }
  if (flags & T(RESPONSE_COMPLETE_FINAL)) sem_post(&ended);
}

static void on_release(T(InferenceRequest)* request, uint32_t flags, void* userp) {
  if (shows_release) printf("  release %d, flags %u, on %s\n", request == userp, flags, thread());
  sem_post(&released);
}

static T(InferenceRequest)* new_request(const char* model) {
  T(InferenceRequest)* request;
  MUST(InferenceRequestNew(&request, server, model, -1));
  MUST(InferenceRequestSetReleaseCallback(request, on_release, request));
  MUST(InferenceRequestSetResponseCallback(request, allocator, "for the allocator", on_response, "for the response"));
  return request;
}

static T(InferenceRequest)* request_with_x(const char* model, int64_t length) {
  T(InferenceRequest)* request = new_request(model);
  MUST(InferenceRequestAddInput(request, "x", T(TYPE_FP32), &length, 1));
  MUST(InferenceRequestAppendInputData(request, "x", x, (size_t)length * sizeof *x, T(MEMORY_CPU), 0));
  return request;
}

static void wait_for_the_end(void) {
  sem_wait(&ended);
  sem_wait(&released);
}

static void run(const char* title, T(InferenceRequest)* request) {
  printf("%s\n", title);
  T(Error)* error = T(ServerInferAsync)(server, request, NULL);
  if (error) return show("  refused", error);
  wait_for_the_end();
}

static void run_and_delete(const char* title, T(InferenceRequest)* request) {
  run(title, request);
  MUST(InferenceRequestDelete(request));
}

static void show_message(const char* title, T(Message)* message) {
  const char* json;
  size_t size;
  MUST(MessageSerializeToJson(message, &json, &size));
  printf("%s %.*s\n", title, (int)size, json);
  MUST(MessageDelete(message));
}

static void show_ready(const char* model, int64_t version) {
  bool ready = true;
  SHOW(ServerModelIsReady(server, model, version, &ready));
  printf("  %s %ld: %d\n", model, version, ready);
}

static void names(void) {
  uint32_t major, minor;
  MUST(ApiVersion(&major, &minor));
  printf("API %u.%u; %d\n", major, minor, T(StringToDataType)("fp32"));
  for (int number = 0; number < 16; number++) {
    T(Error)* error = T(ErrorNew)(number % 8, "words");
    const char* name = T(DataTypeString)(number);
    printf("%s %d %u, %s, %s, %s, %d %s %s\n", name, T(StringToDataType)(name), T(DataTypeByteSize)(number),
           T(MemoryTypeString)(number), T(ParameterTypeString)(number), T(InstanceGroupKindString)(number),
           T(ErrorCode)(error), T(ErrorCodeString)(error), T(ErrorMessage)(error));
    T(ErrorDelete)(error);
  }
}

static void questions(void) {
  bool live, ready;
  MUST(ServerIsLive(server, &live));
  MUST(ServerIsReady(server, &ready));
  printf("live %d, ready %d\n", live, ready);
  show_ready("double", -1), show_ready("double", 1), show_ready("double", 2), show_ready("absent", -1);
  T(Message)* message;
  MUST(ServerModelMetadata(server, "count", -1, &message));
  show_message("metadata", message);
  MUST(ServerModelIndex(server, T(INDEX_FLAG_READY), &message));
  show_message("index", message);
  SHOW(ServerModelMetadata(server, "absent", -1, &message));
  SHOW(ServerModelConfig(server, "double", -1, 2, &message));
  SHOW(ServerModelStatistics(server, "absent", -1, &message));
  for (const char **model = (const char*[]){"double", "count", NULL}; *model; model++) {
    uint32_t batch, transaction;
    MUST(ServerModelBatchProperties(server, *model, -1, &batch, NULL));
    MUST(ServerModelTransactionProperties(server, *model, -1, &transaction, NULL));
    printf("%s: batch %u, transaction %u\n", *model, batch, transaction);
  }
}

static void answers(void) {
  T(InferenceRequest)* request = request_with_x("double", 3);
  run("every output", request);
  MUST(InferenceRequestAddRequestedOutput(request, "y"));
  MUST(InferenceRequestRemoveAllInputData(request, "x"));
  MUST(InferenceRequestAppendInputData(request, "x", x + 2, 4, T(MEMORY_CPU), 0));
  MUST(InferenceRequestAppendInputData(request, "x", x, 8, T(MEMORY_CPU_PINNED), 0));
  run("again, with one output and an input in pieces", request);
  MUST(InferenceRequestRemoveRequestedOutput(request, "y"));
  MUST(InferenceRequestAddRequestedOutput(request, "seen"));
  MUST(InferenceRequestAddInput(request, "text", T(TYPE_BYTES), (int64_t[]){2}, 1));
  MUST(InferenceRequestAppendInputData(request, "text", "\2\0\0\0hi\0\0\0\0", 10, T(MEMORY_CPU), 0));
  MUST(InferenceRequestSetId(request, "mine"));
  MUST(InferenceRequestSetStringParameter(request, "word", "é"));
  MUST(InferenceRequestSetIntParameter(request, "number", -3));
  MUST(InferenceRequestSetBoolParameter(request, "switch", true));
  MUST(InferenceRequestSetDoubleParameter(request, "fraction", 0.5));
  MUST(InferenceRequestSetPriorityUInt64(request, 1));
  MUST(InferenceRequestSetTimeoutMicroseconds(request, 600000000));
  run_and_delete("text, an id and parameters", request);

  request = request_with_x("double", 0);
  MUST(InferenceRequestAddRequestedOutput(request, "y"));
  run_and_delete("an empty output", request);

  request = request_with_x("sequence", 1);
  MUST(InferenceRequestAddRequestedOutput(request, "seen"));
  run("a sequence with no id", request);
  MUST(InferenceRequestSetCorrelationId(request, 7));
  run("a sequence that has not started", request);
  MUST(InferenceRequestSetFlags(request, T(REQUEST_FLAG_SEQUENCE_START)));
  run("its start", request);
  MUST(InferenceRequestSetFlags(request, T(REQUEST_FLAG_SEQUENCE_END)));
  run("its end", request);
  MUST(InferenceRequestSetCorrelationIdString(request, "seven"));
  MUST(InferenceRequestSetFlags(request, T(REQUEST_FLAG_SEQUENCE_START) | T(REQUEST_FLAG_SEQUENCE_END)));
  run_and_delete("a sequence with a name", request);

  /* Triton releases a decoupled model's request at any point among its responses. */
  shows_release = false;
  for (int32_t count = 0; count < 3; count += 2) {
    request = new_request("count");
    MUST(InferenceRequestAddInput(request, "count", T(TYPE_INT32), (int64_t[]){1}, 1));
    MUST(InferenceRequestAppendInputData(request, "count", &count, 4, T(MEMORY_CPU), 0));
    run_and_delete("a stream", request);
  }
  shows_release = true;
}

static void failures(const char* held) {
  T(InferenceRequest)* request;
  SHOW(InferenceRequestNew(&request, server, "absent", -1));
  SHOW(InferenceRequestNew(&request, server, "double", 2));
  run_and_delete("no input", new_request("double"));

  request = request_with_x("double", 3);
  SHOW(InferenceRequestAddInput(request, "x", T(TYPE_FP32), (int64_t[]){1}, 1));
  SHOW(InferenceRequestAppendInputData(request, "absent", x, 4, T(MEMORY_CPU), 0));
  SHOW(InferenceRequestRemoveInput(request, "absent"));
  SHOW(InferenceRequestRemoveAllInputData(request, "absent"));
  SHOW(InferenceRequestRemoveRequestedOutput(request, "absent"));
  SHOW(InferenceRequestCancel(request));
  bool cancelled;
  SHOW(InferenceRequestIsCancelled(request, &cancelled));
  MUST(InferenceRequestAddRequestedOutput(request, "absent"));
  run("an unknown output", request);
  MUST(InferenceRequestRemoveAllRequestedOutputs(request));
  MUST(InferenceRequestAppendInputData(request, "x", x, 4, T(MEMORY_CPU), 0));
  run("too many bytes", request);
  MUST(InferenceRequestRemoveAllInputs(request));
  MUST(InferenceRequestAddInput(request, "x", T(TYPE_INT32), (int64_t[]){1}, 1));
  MUST(InferenceRequestAppendInputData(request, "x", x, 4, T(MEMORY_CPU), 0));
  run_and_delete("another datatype", request);

  request = request_with_x("double", 1);
  MUST(InferenceRequestSetBoolParameter(request, "fail", true));
  run_and_delete("a model's error", request);

  request = request_with_x("double", 1);
  MUST(InferenceRequestAddRequestedOutput(request, failing_output = "y"));
  run_and_delete("an allocator's error", request);
  failing_output = "";

  printf("cancelling\n");
  request = request_with_x("double", 1);
  MUST(InferenceRequestSetStringParameter(request, "hold", held));
  MUST(ServerInferAsync(server, request, NULL));
  while (unlink(held)) usleep(1000);
  MUST(InferenceRequestCancel(request));
  wait_for_the_end();
  MUST(InferenceRequestIsCancelled(request, &cancelled));
  printf("  cancelled %d\n", cancelled);
  MUST(InferenceRequestDelete(request));
}

static void control(const char* second) {
  const T(Parameter)* mapping = T(ParameterNew)("folder", T(PARAMETER_STRING), "renamed");
  SHOW(ServerLoadModel(server, "renamed"));
  SHOW(ServerRegisterModelRepository(server, second, &mapping, 1));
  SHOW(ServerRegisterModelRepository(server, second, NULL, 0));
  SHOW(ServerRegisterModelRepository(server, "/no/such/folder", NULL, 0));
  T(ParameterDelete)((T(Parameter)*)mapping);
  SHOW(ServerLoadModel(server, "renamed"));
  SHOW(ServerUnregisterModelRepository(server, second));
  SHOW(ServerUnregisterModelRepository(server, second));
  show_ready("renamed", -1), show_ready("folder", -1);
  /* Triton crashes if a model is unloaded before the thread that loaded it has let go of it. That happens a moment
   * after ServerLoadModel returns, and no call tells when. */
  sleep(2);
  SHOW(ServerUnloadModel(server, "renamed"));
  show_ready("renamed", -1);
  SHOW(ServerUnloadModelAndDependents(server, "absent"));
  SHOW(ServerPollModelRepository(server));
}

int main(int count, char** arguments) {
  if (count != 5) return 2;
  setvbuf(stdout, NULL, _IOLBF, 0);
  main_thread = pthread_self();
  sem_init(&ended, 0, 0);
  sem_init(&released, 0, 0);
  names();

  T(ServerOptions)* options;
  MUST(ServerOptionsNew(&options));
  MUST(ServerOptionsSetLogInfo(options, false));
  MUST(ServerOptionsSetBackendDirectory(options, arguments[3]));
  SHOW(ServerNew(&server, options));
  MUST(ServerOptionsSetModelRepositoryPath(options, arguments[1]));
  MUST(ServerOptionsSetModelControlMode(options, T(MODEL_CONTROL_EXPLICIT)));
  MUST(ServerOptionsSetStartupModel(options, "count"));
  MUST(ServerOptionsSetStartupModel(options, "double"));
  MUST(ServerOptionsSetStartupModel(options, "sequence"));
  MUST(ServerNew(&server, options));
  MUST(ServerOptionsDelete(options));
  MUST(ResponseAllocatorNew(&allocator, on_alloc, on_free, on_start));

  questions();
  answers();
  failures(arguments[4]);
  control(arguments[2]);

  bool live = true, ready = true;
  T(InferenceRequest)* request;
  SHOW(ServerStop(server));
  SHOW(ServerIsLive(server, &live));
  SHOW(ServerIsReady(server, &ready));
  printf("live %d, ready %d\n", live, ready);
  SHOW(InferenceRequestNew(&request, server, "double", -1));
  SHOW(ServerLoadModel(server, "double"));
  SHOW(ServerDelete(server));
  SHOW(ResponseAllocatorDelete(allocator));
  return 0;
}
