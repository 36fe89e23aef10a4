/* What a host program may do to the library, and what the library must not do to its host.
 *
 * Usage: hazards REPOSITORY. It ends with a server running and requests in flight.
 */
#define _GNU_SOURCE
#include <assert.h>
#include <locale.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "triton/core/tritonserver.h"

#define T(name) TRITONSERVER_##name
#define MUST(call) expect(__LINE__, T(call), -1, "")
#define FAILS(call, code, words) expect(__LINE__, T(call), T(ERROR_##code), words)

static T(Server)* server;
static T(ResponseAllocator)* allocator;
static const char* repository;

static void expect(int line, T(Error)* error, int code, const char* words) {
  if (error ? (int)T(ErrorCode)(error) == code && strstr(T(ErrorMessage)(error), words) : code == -1) {
    return T(ErrorDelete)(error);
  }
  fprintf(stderr, "line %d: %s\n", line, error ? T(ErrorMessage)(error) : "no error");
  _exit(1);
}

static T(Error)* on_alloc(
    T(ResponseAllocator)* given, const char* tensor, size_t size, T(MemoryType) preferred, int64_t device, void* userp,
    void** buffer, void** tag, T(MemoryType)* actual, int64_t* actual_device) {
  *buffer = malloc(size);
  return NULL;
}

static T(Error)* on_free(
    T(ResponseAllocator)* given, void* buffer, void* tag, size_t size, T(MemoryType) type, int64_t device) {
  free(buffer);
  return NULL;
}

typedef struct Call {
  T(InferenceRequest)* request;
  float x[4];
  /* The first value of the last response, as its bits. */
  union {
    float y;
    int32_t number;
  };
  int responses, finals, error, repeats;
  /* Called from inside the response callback. */
  void (*inside)(struct Call*);
  sem_t released;
} Call;

static void on_response(T(InferenceResponse)* response, uint32_t flags, void* userp) {
  Call* call = userp;
  call->finals += flags & T(RESPONSE_COMPLETE_FINAL);
  if (!response) return;
  T(Error)* error = T(InferenceResponseError)(response);
  call->error = error ? (int)T(ErrorCode)(error) : -1;
  if (!error) {
    const char* name;
    T(DataType) datatype;
    const int64_t* shape;
    uint64_t rank;
    const void* data;
    size_t size;
    T(MemoryType) type;
    int64_t device;
    void* tag;
    MUST(InferenceResponseOutput(response, 0, &name, &datatype, &shape, &rank, &data, &size, &type, &device, &tag));
    memcpy(&call->y, data, 4);
    FAILS(InferenceResponseOutput(response, 9, &name, &datatype, &shape, &rank, &data, &size, &type, &device, &tag),
          INVALID_ARG, "out of range");
  }
  if (call->inside) call->inside(call);
  call->responses++;
  T(ErrorDelete)(error);
  MUST(InferenceResponseDelete(response));
}

static void on_release(T(InferenceRequest)* request, uint32_t flags, void* userp) {
  Call* call = userp;
  if (call->repeats-- > 0) {
    call->x[0]++;
    return MUST(ServerInferAsync(server, request, NULL));
  }
  MUST(InferenceRequestDelete(request));
  sem_post(&call->released);
}

/* The value is written after the buffer has been lent, so an early copy would miss it. */
static Call* prepare(const char* model, float value) {
  Call* call = calloc(1, sizeof *call);
  sem_init(&call->released, 0, 0);
  MUST(InferenceRequestNew(&call->request, server, model, -1));
  MUST(InferenceRequestSetResponseCallback(call->request, allocator, NULL, on_response, call));
  MUST(InferenceRequestSetReleaseCallback(call->request, on_release, call));
  if (!strcmp(model, "count")) {
    MUST(InferenceRequestAddInput(call->request, "count", T(TYPE_INT32), (int64_t[]){1}, 1));
    MUST(InferenceRequestAppendInputData(call->request, "count", call->x, 4, T(MEMORY_CPU), 0));
    memcpy(call->x, &(int32_t){value}, 4);
    return call;
  }
  bool batched = !strcmp(model, "onnx");
  MUST(InferenceRequestAddInput(call->request, "x", T(TYPE_FP32), (int64_t[]){1, 4} + !batched, 1 + batched));
  MUST(InferenceRequestAppendInputData(call->request, "x", call->x, sizeof call->x, T(MEMORY_CPU), 0));
  call->x[0] = value;
  return call;
}

static Call* submit(Call* call) {
  MUST(ServerInferAsync(server, call->request, NULL));
  return call;
}

static Call finish(Call* call) {
  sem_wait(&call->released);
  Call result = *call;
  free(call);
  return result;
}

static void start_server(const char* model) {
  T(ServerOptions)* options;
  MUST(ServerOptionsNew(&options));
  MUST(ServerOptionsSetModelRepositoryPath(options, repository));
  MUST(ServerOptionsSetModelControlMode(options, T(MODEL_CONTROL_EXPLICIT)));
  MUST(ServerOptionsSetStartupModel(options, model));
  MUST(ServerOptionsSetLogInfo(options, false));
  FAILS(ServerOptionsSetModelControlMode(options, 9), INVALID_ARG, "ModelControlMode");
  FAILS(ServerOptionsSetServerId(options, NULL), INVALID_ARG, "null");
  FAILS(ServerOptionsSetServerId(options, "\xff"), INVALID_ARG, "UTF-8");
  FAILS(ServerOptionsSetCacheConfig(options, "local", "[1"), INVALID_ARG, "CacheConfig");
  MUST(ServerNew(&server, options));
  MUST(ServerOptionsDelete(options));
}

static void* start_on_a_thread_that_ends(void* unused) {
  start_server("onnx");
  return NULL;
}

static void* send_many(void* first) {
  for (long value = (long)first; value < (long)first + 50; value++) {
    assert(finish(submit(prepare("onnx", value))).y == value);
  }
  return NULL;
}

static void load_and_call_another_model(Call* call) {
  MUST(ServerLoadModel(server, "double"));
  assert(finish(submit(prepare("double", call->y))).y == 2 * call->y);
}

static void read_slowly(Call* call) {
  assert(call->number == call->responses);
  if (call->responses % 50 == 0) usleep(10000);
}

static void delete_the_server(Call* call) { MUST(ServerDelete(server)); }

static void refuse_bad_tensors(void) {
  Call* call = prepare("double", 0);
  struct {
    T(DataType) datatype;
    int64_t length;
    const char *bytes, *words;
  } faults[] = {
      {T(TYPE_BYTES), 1, "\xff\xff\xff\x7f", "the data ends inside element 0"},
      {T(TYPE_BYTES), INT64_MAX, "abcd", "cannot fit"},
      {T(TYPE_FP32), -1, "abcd", "negative"},
      {T(TYPE_FP32), 2, "abcd", "needs 8 bytes"},
      {99, 1, "abcd", "not a datatype"},
  };
  for (size_t at = 0; at < sizeof faults / sizeof *faults; at++) {
    MUST(InferenceRequestAddInput(call->request, "text", faults[at].datatype, &faults[at].length, 1));
    MUST(InferenceRequestAppendInputData(call->request, "text", faults[at].bytes, 4, T(MEMORY_CPU), 0));
    FAILS(ServerInferAsync(server, call->request, NULL), INVALID_ARG, faults[at].words);
    MUST(InferenceRequestRemoveInput(call->request, "text"));
  }
  MUST(InferenceRequestSetStringParameter(call->request, "word", "\xff"));
  FAILS(ServerInferAsync(server, call->request, NULL), INVALID_ARG, "UTF-8");
  MUST(InferenceRequestSetStringParameter(call->request, "word", "fine"));
  assert(finish(submit(call)).finals == 1);
}

int main(int count, char** arguments) {
  repository = arguments[1];
  signal(SIGINT, SIG_DFL);
  signal(SIGPIPE, SIG_DFL);
  MUST(ResponseAllocatorNew(&allocator, on_alloc, on_free, NULL));
  pthread_t threads[8];
  pthread_create(threads, NULL, start_on_a_thread_that_ends, NULL);
  pthread_join(threads[0], NULL);
  assert(signal(SIGINT, SIG_DFL) == SIG_DFL && signal(SIGPIPE, SIG_DFL) == SIG_DFL);
  assert(!strcmp(setlocale(LC_ALL, NULL), "C"));

  for (long at = 0; at < 8; at++) pthread_create(threads + at, NULL, send_many, (void*)(1000 * at));
  for (long at = 0; at < 8; at++) pthread_join(threads[at], NULL);

  Call* call = prepare("onnx", 0);
  call->repeats = 100;
  Call result = finish(submit(call));
  assert(result.y == 100 && result.finals == 101);

  call = prepare("onnx", 21);
  call->inside = load_and_call_another_model;
  assert(finish(submit(call)).y == 21);
  refuse_bad_tensors();

  /* A worker dies, and is replaced. */
  call = prepare("double", 1);
  MUST(InferenceRequestSetBoolParameter(call->request, "exit", true));
  assert(finish(submit(call)).error != -1);
  assert(finish(submit(prepare("double", 1))).y == 2);

  MUST(ServerLoadModel(server, "count"));
  call = prepare("count", 500);
  call->inside = read_slowly;
  submit(call);
  MUST(ServerStop(server));
  assert(call->responses == 500 && call->finals == 1 && finish(call).number == 499);
  MUST(ServerDelete(server));
  bool live;
  FAILS(ServerIsLive(server, &live), INVALID_ARG, "deleted");

  start_server("onnx");
  call = prepare("onnx", 5);
  call->inside = delete_the_server;
  assert(finish(submit(call)).y == 5);

  start_server("onnx");
  MUST(ServerLoadModel(server, "double"));
  call = prepare("double", 1);
  MUST(InferenceRequestSetStringParameter(call->request, "hold", "held"));
  submit(call);
  while (unlink("held")) usleep(1000);
  for (int at = 0; at < 200; at++) submit(prepare("onnx", at));
  puts("exiting");
  return 0;
}
