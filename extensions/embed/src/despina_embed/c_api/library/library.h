/* What the library's files share.
 *
 * Requests and responses are plain C records, so that filling in or reading one never waits for Python's lock. All
 * else is a call of a function in despina_embed/c_api/exports.py, which knows servers and options by number.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdatomic.h>

#include "triton/core/tritonserver.h"

typedef TRITONSERVER_Error Error;
typedef TRITONSERVER_InferenceRequest Request;
typedef TRITONSERVER_InferenceResponse Response;
typedef TRITONSERVER_ResponseAllocator Allocator;
typedef TRITONSERVER_Server Server;

#define COUNT(array) (sizeof(array) / sizeof(*(array)))
/* A handle as Python gets it, for the format "K". */
#define NUMBER(handle) ((unsigned long long)(uintptr_t)(handle))

#define REQUIRE(condition) \
  if (!(condition)) return failure(TRITONSERVER_ERROR_INVALID_ARG, "%s: an argument is null or out of range", __func__)
#define ALLOCATED(pointer) \
  if (!(pointer)) return &out_of_memory

/* basics.c */

struct TRITONSERVER_Error {
  TRITONSERVER_Error_Code code;
  char* message;
};

struct TRITONSERVER_Parameter {
  char* name;
  TRITONSERVER_ParameterType type;
  void* value;
  size_t size;
};

struct TRITONSERVER_ResponseAllocator {
  TRITONSERVER_ResponseAllocatorAllocFn_t alloc;
  TRITONSERVER_ResponseAllocatorReleaseFn_t release;
  TRITONSERVER_ResponseAllocatorStartFn_t start;
};

extern Error out_of_memory;
Error* failure(TRITONSERVER_Error_Code code, const char* format, ...) __attribute__((format(printf, 2, 3)));
/* A copy with a zero byte after it, or NULL. */
void* copy_of(const void* bytes, size_t size);

/* python.c */

/* What a Python function returned: a number, or bytes, which are the caller's to free. */
typedef struct {
  long long number;
  char* text;
  size_t size;
} Result;

struct TRITONSERVER_Message {
  Result result;
};

struct TRITONSERVER_Metrics {
  Result result;
};

/* Set once the host has begun to exit, when its callbacks may no longer work. */
extern atomic_bool exiting;
/* Takes Python's lock, starting Python if need be. Unless it fails, PyGILState_Release must follow. */
Error* enter_python(PyGILState_STATE* state);
/* Calls a function of exports.py. `format` is Py_BuildValue's, for a tuple. `result` may be NULL. */
Error* call(Result* result, const char* function, const char* format, ...);
/* Turns Python's pending exception into an error. */
Error* caught(void);
void stop_servers_at_exit(void);

/* request.c */

/* Whom a request's responses go to. Python carries a copy, as bytes, so that no response needs the request itself. */
typedef struct {
  Server* server;
  Request* request;
  Allocator* allocator;
  Allocator memory;
  void* allocator_userp;
  TRITONSERVER_InferenceResponseCompleteFn_t complete;
  void* complete_userp;
  TRITONSERVER_InferenceRequestReleaseFn_t release;
  void* release_userp;
} Callbacks;

/* Appends `item` and gives up the reference to it. On a failure, `*list` becomes NULL. */
void append(PyObject** list, PyObject* item);
PyObject* describe_parameter(const TRITONSERVER_Parameter* parameter);

/* response.c */

/* For Python: makes a response of each item in a list, and calls the callbacks. */
PyObject* deliver(PyObject* unused, PyObject* list);
