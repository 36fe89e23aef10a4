/* Converts temperatures through the C API. Its argument is a repository that has `fahrenheit`. */
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>

#include "triton/core/tritonserver.h"

static sem_t released;

static void check(TRITONSERVER_Error* error) {
  if (!error) return;
  fprintf(stderr, "%s: %s\n", TRITONSERVER_ErrorCodeString(error), TRITONSERVER_ErrorMessage(error));
  exit(1);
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

static void on_response(TRITONSERVER_InferenceResponse* response, uint32_t flags, void* userp) {
  const char* name;
  TRITONSERVER_DataType datatype;
  const int64_t* shape;
  uint64_t rank;
  const void* data;
  size_t size;
  TRITONSERVER_MemoryType type;
  int64_t device;
  void* tag;
  check(TRITONSERVER_InferenceResponseError(response));
  check(TRITONSERVER_InferenceResponseOutput(
      response, 0, &name, &datatype, &shape, &rank, &data, &size, &type, &device, &tag));
  printf("%g %g\n", ((const float*)data)[0], ((const float*)data)[1]);
  check(TRITONSERVER_InferenceResponseDelete(response));
}

static void on_release(TRITONSERVER_InferenceRequest* request, uint32_t flags, void* userp) {
  check(TRITONSERVER_InferenceRequestDelete(request));
  sem_post(&released);
}

int main(int count, char** arguments) {
  TRITONSERVER_ServerOptions* options;
  TRITONSERVER_Server* server;
  check(TRITONSERVER_ServerOptionsNew(&options));
  check(TRITONSERVER_ServerOptionsSetModelRepositoryPath(options, arguments[1]));
  check(TRITONSERVER_ServerOptionsSetModelControlMode(options, TRITONSERVER_MODEL_CONTROL_EXPLICIT));
  check(TRITONSERVER_ServerOptionsSetStrictModelConfig(options, false));
  check(TRITONSERVER_ServerNew(&server, options));
  check(TRITONSERVER_ServerOptionsDelete(options));
  check(TRITONSERVER_ServerLoadModel(server, "fahrenheit"));

  const float celsius[] = {20, 100};
  const int64_t shape[] = {2, 1};
  TRITONSERVER_ResponseAllocator* allocator;
  TRITONSERVER_InferenceRequest* request;
  check(TRITONSERVER_ResponseAllocatorNew(&allocator, allocate, deallocate, NULL));
  check(TRITONSERVER_InferenceRequestNew(&request, server, "fahrenheit", -1));
  check(TRITONSERVER_InferenceRequestAddInput(request, "celsius", TRITONSERVER_TYPE_FP32, shape, 2));
  check(TRITONSERVER_InferenceRequestAppendInputData(
      request, "celsius", celsius, sizeof celsius, TRITONSERVER_MEMORY_CPU, 0));
  check(TRITONSERVER_InferenceRequestSetResponseCallback(request, allocator, NULL, on_response, NULL));
  check(TRITONSERVER_InferenceRequestSetReleaseCallback(request, on_release, NULL));
  sem_init(&released, 0, 0);
  check(TRITONSERVER_ServerInferAsync(server, request, NULL));
  sem_wait(&released);

  check(TRITONSERVER_ServerDelete(server));
  check(TRITONSERVER_ResponseAllocatorDelete(allocator));
  return 0;
}
