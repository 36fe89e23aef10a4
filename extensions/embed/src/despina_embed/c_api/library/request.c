/* A request is only collected here. Python checks it when it is submitted. */
#include "library.h"

typedef struct {
  const void* data;
  size_t size;
  bool on_gpu;
  int64_t device;
} Piece;

/* An input, a requested output or a parameter, in a list of its kind. */
typedef struct Entry {
  struct Entry* next;
  TRITONSERVER_Parameter* parameter;
  TRITONSERVER_DataType datatype;
  int64_t* shape;
  size_t rank;
  Piece* pieces;
  size_t piece_count;
  char name[];
} Entry;

struct TRITONSERVER_InferenceRequest {
  char *model, *id, *correlation_text;
  int64_t version;
  uint64_t correlation_number, priority, timeout;
  uint32_t flags;
  Entry *inputs, *outputs, *parameters;
  Callbacks callbacks;
  /* Python's number for its last submission, or 0. */
  atomic_ullong ticket;
  atomic_bool cancelled;
};

/* The link that leads to the entry of this name or, if there is none, the empty link at the end of the list. */
static Entry** find(Entry** list, const char* name) {
  while (*list && strcmp((*list)->name, name)) list = &(*list)->next;
  return list;
}

static Entry* find_or_add(Entry** list, const char* name) {
  Entry** link = find(list, name);
  if (!*link && (*link = calloc(1, sizeof(Entry) + strlen(name) + 1))) strcpy((*link)->name, name);
  return *link;
}

static void drop(Entry** link) {
  Entry* entry = *link;
  *link = entry->next;
  TRITONSERVER_ParameterDelete(entry->parameter);
  free(entry->shape);
  free(entry->pieces);
  free(entry);
}

static Error* drop_all(Entry** list) {
  while (*list) drop(list);
  return NULL;
}

static Error* no_input(const char* name) {
  return failure(TRITONSERVER_ERROR_INVALID_ARG, "input '%s' does not exist in request", name);
}

static Error* set_text(char** field, const char* text) {
  char* copy = strdup(text);
  ALLOCATED(copy);
  free(*field);
  *field = copy;
  return NULL;
}

Error* TRITONSERVER_InferenceRequestNew(Request** made, Server* server, const char* model, int64_t version) {
  REQUIRE(made && model);
  Error* error = call(NULL, "check_model", "(KsL)", NUMBER(server), model, (long long)version);
  if (error) return error;
  Request* request = calloc(1, sizeof *request);
  ALLOCATED(request);
  request->version = version;
  if ((error = set_text(&request->model, model))) {
    free(request);
    return error;
  }
  *made = request;
  return NULL;
}

Error* TRITONSERVER_InferenceRequestDelete(Request* request) {
  if (!request) return NULL;
  drop_all(&request->inputs);
  drop_all(&request->outputs);
  drop_all(&request->parameters);
  free(request->model);
  free(request->id);
  free(request->correlation_text);
  free(request);
  return NULL;
}

Error* TRITONSERVER_InferenceRequestSetId(Request* request, const char* id) {
  REQUIRE(request && id);
  return set_text(&request->id, id);
}

Error* TRITONSERVER_InferenceRequestId(Request* request, const char** id) {
  REQUIRE(request && id);
  *id = request->id ? request->id : "";
  return NULL;
}

Error* TRITONSERVER_InferenceRequestSetFlags(Request* request, uint32_t flags) {
  REQUIRE(request);
  request->flags = flags;
  return NULL;
}

Error* TRITONSERVER_InferenceRequestSetCorrelationId(Request* request, uint64_t id) {
  REQUIRE(request);
  free(request->correlation_text);
  request->correlation_text = NULL;
  request->correlation_number = id;
  return NULL;
}

Error* TRITONSERVER_InferenceRequestSetCorrelationIdString(Request* request, const char* id) {
  REQUIRE(request && id);
  request->correlation_number = 0;
  return set_text(&request->correlation_text, id);
}

Error* TRITONSERVER_InferenceRequestSetPriorityUInt64(Request* request, uint64_t priority) {
  REQUIRE(request);
  request->priority = priority;
  return NULL;
}

Error* TRITONSERVER_InferenceRequestSetTimeoutMicroseconds(Request* request, uint64_t timeout) {
  REQUIRE(request);
  request->timeout = timeout;
  return NULL;
}

static Error* set_parameter(Request* request, const char* key, TRITONSERVER_ParameterType type, const void* value) {
  TRITONSERVER_Parameter* parameter = TRITONSERVER_ParameterNew(key, type, value);
  ALLOCATED(parameter);
  Entry* entry = find_or_add(&request->parameters, key);
  TRITONSERVER_ParameterDelete(entry ? entry->parameter : parameter);
  ALLOCATED(entry);
  entry->parameter = parameter;
  return NULL;
}

Error* TRITONSERVER_InferenceRequestSetStringParameter(Request* request, const char* key, const char* value) {
  REQUIRE(request && key && value);
  return set_parameter(request, key, TRITONSERVER_PARAMETER_STRING, value);
}

Error* TRITONSERVER_InferenceRequestSetIntParameter(Request* request, const char* key, int64_t value) {
  REQUIRE(request && key);
  return set_parameter(request, key, TRITONSERVER_PARAMETER_INT, &value);
}

Error* TRITONSERVER_InferenceRequestSetBoolParameter(Request* request, const char* key, bool value) {
  REQUIRE(request && key);
  return set_parameter(request, key, TRITONSERVER_PARAMETER_BOOL, &value);
}

Error* TRITONSERVER_InferenceRequestSetDoubleParameter(Request* request, const char* key, double value) {
  REQUIRE(request && key);
  return set_parameter(request, key, TRITONSERVER_PARAMETER_DOUBLE, &value);
}

Error* TRITONSERVER_InferenceRequestAddInput(
    Request* request, const char* name, TRITONSERVER_DataType datatype, const int64_t* shape, uint64_t rank) {
  REQUIRE(request && name && (shape || !rank) && rank <= 64);
  if (*find(&request->inputs, name)) {
    return failure(TRITONSERVER_ERROR_INVALID_ARG, "input '%s' already exists in request", name);
  }
  Entry* input = find_or_add(&request->inputs, name);
  ALLOCATED(input);
  ALLOCATED(input->shape = copy_of(shape, rank * sizeof *shape));
  input->rank = rank;
  input->datatype = datatype;
  return NULL;
}

Error* TRITONSERVER_InferenceRequestAppendInputData(
    Request* request, const char* name, const void* data, size_t size, TRITONSERVER_MemoryType memory_type,
    int64_t device) {
  REQUIRE(request && name && (data || !size) && size <= PY_SSIZE_T_MAX);
  Entry* input = *find(&request->inputs, name);
  if (!input) return no_input(name);
  if (!size) return NULL;
  Piece* pieces = realloc(input->pieces, (input->piece_count + 1) * sizeof *pieces);
  ALLOCATED(pieces);
  pieces[input->piece_count++] = (Piece){data, size, memory_type == TRITONSERVER_MEMORY_GPU, device};
  input->pieces = pieces;
  return NULL;
}

Error* TRITONSERVER_InferenceRequestRemoveAllInputData(Request* request, const char* name) {
  REQUIRE(request && name);
  Entry* input = *find(&request->inputs, name);
  if (!input) return no_input(name);
  input->piece_count = 0;
  return NULL;
}

Error* TRITONSERVER_InferenceRequestRemoveInput(Request* request, const char* name) {
  REQUIRE(request && name);
  Entry** link = find(&request->inputs, name);
  if (!*link) return no_input(name);
  drop(link);
  return NULL;
}

Error* TRITONSERVER_InferenceRequestRemoveAllInputs(Request* request) {
  REQUIRE(request);
  return drop_all(&request->inputs);
}

Error* TRITONSERVER_InferenceRequestAddRequestedOutput(Request* request, const char* name) {
  REQUIRE(request && name);
  ALLOCATED(find_or_add(&request->outputs, name));
  return NULL;
}

Error* TRITONSERVER_InferenceRequestRemoveRequestedOutput(Request* request, const char* name) {
  REQUIRE(request && name);
  Entry** link = find(&request->outputs, name);
  if (*link) drop(link);
  return NULL;
}

Error* TRITONSERVER_InferenceRequestRemoveAllRequestedOutputs(Request* request) {
  REQUIRE(request);
  return drop_all(&request->outputs);
}

Error* TRITONSERVER_InferenceRequestSetReleaseCallback(
    Request* request, TRITONSERVER_InferenceRequestReleaseFn_t release, void* userp) {
  REQUIRE(request);
  request->callbacks.release = release;
  request->callbacks.release_userp = userp;
  return NULL;
}

Error* TRITONSERVER_InferenceRequestSetResponseCallback(
    Request* request, Allocator* allocator, void* allocator_userp, TRITONSERVER_InferenceResponseCompleteFn_t complete,
    void* userp) {
  REQUIRE(request && allocator && complete);
  Callbacks* callbacks = &request->callbacks;
  callbacks->allocator = allocator;
  callbacks->memory = *allocator;
  callbacks->allocator_userp = allocator_userp;
  callbacks->complete = complete;
  callbacks->complete_userp = userp;
  return NULL;
}

void append(PyObject** list, PyObject* item) {
  if (!item || PyList_Append(*list, item)) Py_CLEAR(*list);
  Py_XDECREF(item);
}

PyObject* describe_parameter(const TRITONSERVER_Parameter* parameter) {
  return Py_BuildValue("(siy#)", parameter->name, parameter->type, parameter->value, (Py_ssize_t)parameter->size);
}

static PyObject* describe_piece(Piece piece) {
  if (piece.on_gpu) return Py_BuildValue("(KnL)", NUMBER(piece.data), (Py_ssize_t)piece.size, (long long)piece.device);
  return PyMemoryView_FromMemory((char*)piece.data, (Py_ssize_t)piece.size, PyBUF_READ);
}

static PyObject* describe_input(const Entry* input) {
  PyObject *shape = PyList_New(0), *pieces = PyList_New(0);
  for (size_t axis = 0; shape && axis < input->rank; axis++) append(&shape, PyLong_FromLongLong(input->shape[axis]));
  for (size_t index = 0; pieces && index < input->piece_count; index++) {
    append(&pieces, describe_piece(input->pieces[index]));
  }
  return Py_BuildValue("(siNN)", input->name, input->datatype, shape, pieces);
}

static PyObject* describe_output(const Entry* output) { return PyUnicode_FromString(output->name); }

static PyObject* describe_setting(const Entry* entry) { return describe_parameter(entry->parameter); }

/* Py_BuildValue's "O&" passes a pointer to one of these. */
typedef struct {
  const Entry* first;
  PyObject* (*describe)(const Entry*);
} Listing;

static PyObject* describe_all(void* argument) {
  const Listing* listing = argument;
  PyObject* list = PyList_New(0);
  for (const Entry* entry = listing->first; list && entry; entry = entry->next) append(&list, listing->describe(entry));
  return list;
}

Error* TRITONSERVER_ServerInferAsync(Server* server, Request* request, TRITONSERVER_InferenceTrace* trace) {
  static atomic_ullong tickets;
  REQUIRE(request && !trace);
  if (!request->callbacks.complete) {
    return failure(TRITONSERVER_ERROR_INVALID_ARG, "the request has no response callback");
  }
  request->callbacks.server = server;
  request->callbacks.request = request;
  request->cancelled = false;
  unsigned long long ticket = request->ticket = ++tickets;
  /* Once Python has accepted the request, a callback may delete it, so nothing here may touch it afterwards. */
  return call(
      NULL, "submit", "(KKy#sLsIKsKKO&O&O&)", NUMBER(server), ticket, (const char*)&request->callbacks,
      (Py_ssize_t)sizeof(Callbacks), request->model, (long long)request->version, request->id, request->flags,
      (unsigned long long)request->correlation_number, request->correlation_text,
      (unsigned long long)request->priority, (unsigned long long)request->timeout, describe_all,
      &(Listing){request->inputs, describe_input}, describe_all, &(Listing){request->outputs, describe_output},
      describe_all, &(Listing){request->parameters, describe_setting});
}

static Error* not_submitted(const char* action) {
  return failure(
      TRITONSERVER_ERROR_INTERNAL,
      "It is not possible to %s before calling TRITONSERVER_InferAsync.", action);
}

Error* TRITONSERVER_InferenceRequestCancel(Request* request) {
  REQUIRE(request);
  if (!request->ticket) return not_submitted("cancel an inference request");
  request->cancelled = true;
  return call(NULL, "cancel", "(KK)", NUMBER(request->callbacks.server), (unsigned long long)request->ticket);
}

Error* TRITONSERVER_InferenceRequestIsCancelled(Request* request, bool* cancelled) {
  REQUIRE(request && cancelled);
  if (!request->ticket) return not_submitted("query cancellation status");
  *cancelled = request->cancelled;
  return NULL;
}
