/* Keeps a model busy through the C API, on Despina's library or on Triton's, and checks every answer.
 *
 * Usage: load REPOSITORY BACKENDS MODEL SAMPLES WIDTH CONCURRENCY
 *
 * SAMPLES is a file of FP32 rows: WIDTH values of `x`, then the WIDTH of the right `y`. Each line of standard input is
 * a run, `REQUESTS SECONDS`, which ends at whichever comes first. It is answered with the requests made, the seconds
 * taken and the bytes resident.
 */
#include <math.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "triton/core/tritonserver.h"

#define MUST(call) check(TRITONSERVER_##call)
#define MOST_VALUES (1 << 20)

static float samples[MOST_VALUES];
static int64_t width;
static sem_t room;

static void check(TRITONSERVER_Error* error) {
  if (!error) return;
  fprintf(stderr, "%s\n", TRITONSERVER_ErrorMessage(error));
  _exit(1);
}

static TRITONSERVER_Error* allocate(
    TRITONSERVER_ResponseAllocator* allocator, const char* tensor, size_t size, TRITONSERVER_MemoryType preferred,
    int64_t preferred_device, void* userp, void** buffer, void** tag, TRITONSERVER_MemoryType* type, int64_t* device) {
  *buffer = malloc(size);
  *type = TRITONSERVER_MEMORY_CPU;
  *device = 0;
  return NULL;
}

static TRITONSERVER_Error* deallocate(
    TRITONSERVER_ResponseAllocator* allocator, void* buffer, void* tag, size_t size, TRITONSERVER_MemoryType type,
    int64_t device) {
  free(buffer);
  return NULL;
}

static void on_response(TRITONSERVER_InferenceResponse* response, uint32_t flags, void* right) {
  const char* name;
  TRITONSERVER_DataType datatype;
  const int64_t* shape;
  uint64_t rank;
  const void* data;
  size_t size;
  TRITONSERVER_MemoryType type;
  int64_t device;
  void* tag;
  MUST(InferenceResponseError(response));
  MUST(InferenceResponseOutput(response, 0, &name, &datatype, &shape, &rank, &data, &size, &type, &device, &tag));
  for (int64_t column = 0; column < width; column++) {
    if (size != width * sizeof(float) || !(fabsf(((const float*)data)[column] - ((float*)right)[column]) < 1e-3)) {
      MUST(ErrorNew(TRITONSERVER_ERROR_INTERNAL, "a wrong answer"));
    }
  }
  MUST(InferenceResponseDelete(response));
}

static void on_release(TRITONSERVER_InferenceRequest* request, uint32_t flags, void* userp) {
  MUST(InferenceRequestDelete(request));
  sem_post(&room);
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

static long resident_bytes(void) {
  long pages = 0;
  FILE* file = fopen("/proc/self/statm", "r");
  if (fscanf(file, "%*d %ld", &pages) != 1) _exit(1);
  fclose(file);
  return pages * sysconf(_SC_PAGESIZE);
}

int main(int count, char** arguments) {
  if (count != 7) return 2;
  const char* model = arguments[3];
  width = atol(arguments[5]);
  int concurrency = atoi(arguments[6]);
  size_t rows = fread(samples, sizeof(float), MOST_VALUES, fopen(arguments[4], "rb")) / (2 * width);

  TRITONSERVER_ServerOptions* options;
  TRITONSERVER_Server* server;
  TRITONSERVER_ResponseAllocator* allocator;
  MUST(ServerOptionsNew(&options));
  MUST(ServerOptionsSetModelRepositoryPath(options, arguments[1]));
  MUST(ServerOptionsSetBackendDirectory(options, arguments[2]));
  MUST(ServerOptionsSetLogInfo(options, false));
  MUST(ServerNew(&server, options));
  MUST(ServerOptionsDelete(options));
  MUST(ResponseAllocatorNew(&allocator, allocate, deallocate, NULL));

  long most, sent = 0;
  double seconds;
  while (scanf("%ld %lf", &most, &seconds) == 2) {
    sem_init(&room, 0, concurrency);
    long first = sent;
    double started = now();
    for (; sent - first < most && now() - started < seconds; sent++) {
      sem_wait(&room);
      float* row = samples + sent % rows * 2 * width;
      char id[32];
      snprintf(id, sizeof id, "%ld", sent);
      TRITONSERVER_InferenceRequest* request;
      MUST(InferenceRequestNew(&request, server, model, -1));
      MUST(InferenceRequestSetId(request, id));
      MUST(InferenceRequestAddInput(request, "x", TRITONSERVER_TYPE_FP32, (int64_t[]){1, width}, 2));
      MUST(InferenceRequestAppendInputData(request, "x", row, width * sizeof *row, TRITONSERVER_MEMORY_CPU, 0));
      MUST(InferenceRequestAddRequestedOutput(request, "y"));
      MUST(InferenceRequestSetResponseCallback(request, allocator, NULL, on_response, row + width));
      MUST(InferenceRequestSetReleaseCallback(request, on_release, NULL));
      MUST(ServerInferAsync(server, request, NULL));
    }
    for (int place = 0; place < concurrency; place++) sem_wait(&room);
    printf("%ld %f %ld\n", sent - first, now() - started, resident_bytes());
    fflush(stdout);
  }
  MUST(ServerDelete(server));
  MUST(ResponseAllocatorDelete(allocator));
  return 0;
}
