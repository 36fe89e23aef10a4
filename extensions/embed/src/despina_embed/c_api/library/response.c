/* Responses: how Python's become C records, the callbacks that hand them over, and what reads them. */
#include "library.h"

/* An output or a parameter. */
typedef struct {
  char* name;
  int type;
  /* An output's shape, or a parameter's value. */
  void* detail;
  size_t detail_size;
  /* An output's bytes in Python's memory, until they have been copied to `buffer`. */
  const void* source;
  size_t size;
  bool allocated;
  void *buffer, *buffer_userp;
  TRITONSERVER_MemoryType memory_type;
  int64_t device;
} Item;

/* A label that the caller has asked for, kept as long as the response. */
typedef struct Label {
  struct Label* next;
  char* text;
} Label;

struct TRITONSERVER_InferenceResponse {
  Callbacks callbacks;
  char *model, *id;
  long long version;
  Error* error;
  Label* _Atomic labels;
  uint32_t output_count, parameter_count;
  /* The outputs, then the parameters. */
  Item items[];
};

static Error* read_item(PyObject* tuple, Item* item) {
  const char *name, *detail;
  Py_ssize_t name_size, detail_size;
  Py_buffer data = {0};
  if (!PyArg_ParseTuple(tuple, "s#iy#|y*", &name, &name_size, &item->type, &detail, &detail_size, &data)) {
    return caught();
  }
  /* The tuple keeps these bytes in place until the delivery is over. */
  item->source = data.buf;
  item->size = (size_t)data.len;
  PyBuffer_Release(&data);
  item->detail_size = (size_t)detail_size;
  ALLOCATED(item->name = copy_of(name, (size_t)name_size));
  ALLOCATED(item->detail = copy_of(detail, item->detail_size));
  return NULL;
}

/* `tuple` is what `_describe` in delivery.py returns. A fault in it becomes the response's error. */
static Response* read_response(PyObject* tuple, const Callbacks* callbacks) {
  PyObject* items = PyTuple_GET_ITEM(tuple, 0);
  size_t count = (size_t)PyList_GET_SIZE(items);
  Response* response = calloc(1, sizeof *response + count * sizeof(Item));
  if (!response) return NULL;
  response->callbacks = *callbacks;
  const char *model = "", *id = "", *message = NULL;
  unsigned outputs = 0;
  int code;
  if (!PyArg_ParseTuple(tuple, "OIsLs|iy", &items, &outputs, &model, &response->version, &id, &code, &message)) {
    response->error = caught();
  }
  if (message) response->error = failure((TRITONSERVER_Error_Code)code, "%s", message);
  response->model = strdup(model);
  response->id = strdup(id);
  response->output_count = outputs;
  response->parameter_count = (uint32_t)count - outputs;
  Error* fault = response->model && response->id ? NULL : &out_of_memory;
  for (size_t index = 0; !fault && index < count; index++) {
    fault = read_item(PyList_GET_ITEM(items, index), &response->items[index]);
  }
  if (fault) {
    TRITONSERVER_ErrorDelete(response->error);
    response->error = fault;
  }
  return response;
}

static Error* write_output(const Callbacks* to, Item* output) {
  Error* error = to->memory.alloc(
      to->allocator, output->name, output->size, TRITONSERVER_MEMORY_CPU, 0, to->allocator_userp, &output->buffer,
      &output->buffer_userp, &output->memory_type, &output->device);
  output->allocated = !error;
  if (error || !output->size) return error;
  if (!output->buffer) {
    return failure(TRITONSERVER_ERROR_INTERNAL, "the allocator gave no memory for output '%s'", output->name);
  }
  if (output->memory_type == TRITONSERVER_MEMORY_GPU) {
    return call(
        NULL, "copy_to_gpu", "(LKKn)", (long long)output->device, NUMBER(output->buffer), NUMBER(output->source),
        (Py_ssize_t)output->size);
  }
  memcpy(output->buffer, output->source, output->size);
  return NULL;
}

typedef struct {
  Callbacks to;
  bool final;
  Response* response;
} Delivery;

static void hand_over(const Delivery* delivery) {
  const Callbacks* to = &delivery->to;
  Response* response = delivery->response;
  if (response && to->memory.start) {
    Error* error = to->memory.start(to->allocator, to->allocator_userp);
    if (response->error) {
      TRITONSERVER_ErrorDelete(error);
    } else {
      response->error = error;
    }
  }
  for (uint32_t index = 0; response && !response->error && index < response->output_count; index++) {
    response->error = write_output(to, &response->items[index]);
  }
  to->complete(response, delivery->final ? TRITONSERVER_RESPONSE_COMPLETE_FINAL : 0, to->complete_userp);
  if (delivery->final && to->release) to->release(to->request, TRITONSERVER_REQUEST_RELEASE_ALL, to->release_userp);
}

/* Each item is a request's `Callbacks`, whether this is its end, and a response or None. The list is handled in
 * groups, so that Python's lock changes hands once for many responses. */
PyObject* deliver(PyObject* unused, PyObject* list) {
  (void)unused;
  Delivery group[64];
  for (Py_ssize_t next = 0; next < PyList_GET_SIZE(list);) {
    size_t count = 0;
    for (; count < COUNT(group) && next < PyList_GET_SIZE(list); count++, next++) {
      PyObject *item = PyList_GET_ITEM(list, next), *response = PyTuple_GET_ITEM(item, 2);
      memcpy(&group[count].to, PyBytes_AS_STRING(PyTuple_GET_ITEM(item, 0)), sizeof(Callbacks));
      group[count].final = PyTuple_GET_ITEM(item, 1) == Py_True;
      group[count].response = response == Py_None ? NULL : read_response(response, &group[count].to);
    }
    PyThreadState* state = PyEval_SaveThread();
    for (size_t index = 0; index < count && !exiting; index++) hand_over(&group[index]);
    PyEval_RestoreThread(state);
  }
  Py_RETURN_NONE;
}

Error* TRITONSERVER_InferenceResponseDelete(Response* response) {
  if (!response) return NULL;
  const Callbacks* to = &response->callbacks;
  for (uint32_t index = 0; index < response->output_count + response->parameter_count; index++) {
    Item* item = &response->items[index];
    if (item->allocated && item->buffer && to->memory.release) {
      TRITONSERVER_ErrorDelete(to->memory.release(
          to->allocator, item->buffer, item->buffer_userp, item->size, item->memory_type, item->device));
    }
    free(item->name);
    free(item->detail);
  }
  for (Label *label = response->labels, *next; label; label = next) {
    next = label->next;
    free(label->text);
    free(label);
  }
  TRITONSERVER_ErrorDelete(response->error);
  free(response->model);
  free(response->id);
  free(response);
  return NULL;
}

Error* TRITONSERVER_InferenceResponseError(Response* response) {
  REQUIRE(response);
  return response->error ? TRITONSERVER_ErrorNew(response->error->code, response->error->message) : NULL;
}

Error* TRITONSERVER_InferenceResponseModel(Response* response, const char** model, int64_t* version) {
  REQUIRE(response && model && version);
  *model = response->model;
  *version = response->version;
  return NULL;
}

Error* TRITONSERVER_InferenceResponseId(Response* response, const char** id) {
  REQUIRE(response && id);
  *id = response->id;
  return NULL;
}

/* A failed response shows no outputs, since some may never have been written. */
static uint32_t outputs_of(const Response* response) { return response->error ? 0 : response->output_count; }

Error* TRITONSERVER_InferenceResponseOutputCount(Response* response, uint32_t* count) {
  REQUIRE(response && count);
  *count = outputs_of(response);
  return NULL;
}

Error* TRITONSERVER_InferenceResponseOutput(
    Response* response, uint32_t index, const char** name, TRITONSERVER_DataType* datatype, const int64_t** shape,
    uint64_t* rank, const void** data, size_t* size, TRITONSERVER_MemoryType* memory_type, int64_t* device,
    void** buffer_userp) {
  REQUIRE(response && index < outputs_of(response));
  REQUIRE(name && datatype && shape && rank && data && size && memory_type && device && buffer_userp);
  const Item* output = &response->items[index];
  *name = output->name;
  *datatype = (TRITONSERVER_DataType)output->type;
  *shape = output->detail;
  *rank = output->detail_size / sizeof(int64_t);
  *data = output->buffer;
  *size = output->size;
  *memory_type = output->memory_type;
  *device = output->device;
  *buffer_userp = output->buffer_userp;
  return NULL;
}

Error* TRITONSERVER_InferenceResponseParameterCount(Response* response, uint32_t* count) {
  REQUIRE(response && count);
  *count = response->parameter_count;
  return NULL;
}

Error* TRITONSERVER_InferenceResponseParameter(
    Response* response, uint32_t index, const char** name, TRITONSERVER_ParameterType* type, const void** value) {
  REQUIRE(response && index < response->parameter_count && name && type && value);
  const Item* parameter = &response->items[response->output_count + index];
  *name = parameter->name;
  *type = (TRITONSERVER_ParameterType)parameter->type;
  *value = parameter->detail;
  return NULL;
}

Error* TRITONSERVER_InferenceResponseOutputClassificationLabel(
    Response* response, uint32_t index, size_t class_index, const char** text) {
  REQUIRE(response && index < outputs_of(response) && text);
  Label* label = malloc(sizeof *label);
  ALLOCATED(label);
  Result found = {0};
  Error* error = call(
      &found, "label", "(KsLsK)", NUMBER(response->callbacks.server), response->model, response->version,
      response->items[index].name, (unsigned long long)class_index);
  *text = label->text = found.text;
  label->next = atomic_exchange(&response->labels, label);
  return error;
}
