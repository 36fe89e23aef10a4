/* The small objects, and the names of the enums. None of this needs Python. */
#include "library.h"

Error out_of_memory = {TRITONSERVER_ERROR_INTERNAL, "out of memory"};

void* copy_of(const void* bytes, size_t size) {
  char* copy = size < PTRDIFF_MAX ? malloc(size + 1) : NULL;
  if (!copy) return NULL;
  if (size) memcpy(copy, bytes, size);
  copy[size] = 0;
  return copy;
}

Error* failure(TRITONSERVER_Error_Code code, const char* format, ...) {
  Error* error = malloc(sizeof *error);
  ALLOCATED(error);
  error->code = code;
  va_list arguments;
  va_start(arguments, format);
  int length = vasprintf(&error->message, format, arguments);
  va_end(arguments);
  if (length >= 0) return error;
  free(error);
  return &out_of_memory;
}

Error* TRITONSERVER_ApiVersion(uint32_t* major, uint32_t* minor) {
  REQUIRE(major && minor);
  *major = TRITONSERVER_API_VERSION_MAJOR;
  *minor = TRITONSERVER_API_VERSION_MINOR;
  return NULL;
}

#define NAME(names, index) ((size_t)(index) < COUNT(names) ? names[index] : "<invalid>")

static const char* const datatypes[] = {"<invalid>", "BOOL",  "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16",
                                        "INT32",     "INT64", "FP16",  "FP32",   "FP64",   "BYTES",  "BF16"};
static const uint32_t datatype_sizes[] = {0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, 0, 2};
static const char* const memory_types[] = {"CPU", "CPU_PINNED", "GPU"};
static const char* const parameter_types[] = {"STRING", "INT", "BOOL", "DOUBLE", "BYTES"};
static const char* const instance_kinds[] = {"AUTO", "CPU", "GPU", "MODEL"};
/* As in Triton, CANCELLED has no name. */
static const char* const codes[] = {"Unknown",     "Internal",    "Not found",     "Invalid argument",
                                    "Unavailable", "Unsupported", "Already exists"};

const char* TRITONSERVER_DataTypeString(TRITONSERVER_DataType datatype) { return NAME(datatypes, datatype); }
const char* TRITONSERVER_MemoryTypeString(TRITONSERVER_MemoryType type) { return NAME(memory_types, type); }
const char* TRITONSERVER_ParameterTypeString(TRITONSERVER_ParameterType type) { return NAME(parameter_types, type); }
const char* TRITONSERVER_InstanceGroupKindString(TRITONSERVER_InstanceGroupKind kind) {
  return NAME(instance_kinds, kind);
}

TRITONSERVER_DataType TRITONSERVER_StringToDataType(const char* name) {
  for (size_t index = 0; name && index < COUNT(datatypes); index++) {
    if (!strcmp(name, datatypes[index])) return (TRITONSERVER_DataType)index;
  }
  return TRITONSERVER_TYPE_INVALID;
}

uint32_t TRITONSERVER_DataTypeByteSize(TRITONSERVER_DataType datatype) {
  return (size_t)datatype < COUNT(datatype_sizes) ? datatype_sizes[datatype] : 0;
}

Error* TRITONSERVER_ErrorNew(TRITONSERVER_Error_Code code, const char* message) {
  return failure(code, "%s", message ? message : "");
}

void TRITONSERVER_ErrorDelete(Error* error) {
  if (!error || error == &out_of_memory) return;
  free(error->message);
  free(error);
}

TRITONSERVER_Error_Code TRITONSERVER_ErrorCode(Error* error) {
  return error ? error->code : TRITONSERVER_ERROR_UNKNOWN;
}

const char* TRITONSERVER_ErrorMessage(Error* error) { return error ? error->message : ""; }

const char* TRITONSERVER_ErrorCodeString(Error* error) {
  return error && (size_t)error->code < COUNT(codes) ? codes[error->code] : "<invalid code>";
}

static TRITONSERVER_Parameter* new_parameter(
    const char* name, TRITONSERVER_ParameterType type, const void* value, size_t size) {
  TRITONSERVER_Parameter* parameter = name && (value || !size) ? malloc(sizeof *parameter) : NULL;
  if (!parameter) return NULL;
  *parameter = (TRITONSERVER_Parameter){strdup(name), type, copy_of(value, size), size};
  if (parameter->name && parameter->value) return parameter;
  TRITONSERVER_ParameterDelete(parameter);
  return NULL;
}

TRITONSERVER_Parameter* TRITONSERVER_ParameterNew(
    const char* name, TRITONSERVER_ParameterType type, const void* value) {
  switch (type) {
    case TRITONSERVER_PARAMETER_STRING: return value ? new_parameter(name, type, value, strlen(value)) : NULL;
    case TRITONSERVER_PARAMETER_INT: return new_parameter(name, type, value, sizeof(int64_t));
    case TRITONSERVER_PARAMETER_BOOL: return new_parameter(name, type, value, sizeof(bool));
    case TRITONSERVER_PARAMETER_DOUBLE: return new_parameter(name, type, value, sizeof(double));
    default: return NULL;
  }
}

TRITONSERVER_Parameter* TRITONSERVER_ParameterBytesNew(const char* name, const void* bytes, uint64_t size) {
  return new_parameter(name, TRITONSERVER_PARAMETER_BYTES, bytes, size);
}

void TRITONSERVER_ParameterDelete(TRITONSERVER_Parameter* parameter) {
  if (!parameter) return;
  free(parameter->name);
  free(parameter->value);
  free(parameter);
}

Error* TRITONSERVER_MessageSerializeToJson(TRITONSERVER_Message* message, const char** json, size_t* size) {
  REQUIRE(message && json && size);
  *json = message->result.text;
  *size = message->result.size;
  return NULL;
}

Error* TRITONSERVER_MessageDelete(TRITONSERVER_Message* message) {
  if (message) free(message->result.text);
  free(message);
  return NULL;
}

Error* TRITONSERVER_MetricsFormatted(
    TRITONSERVER_Metrics* metrics, TRITONSERVER_MetricFormat format, const char** text, size_t* size) {
  REQUIRE(metrics && format == TRITONSERVER_METRIC_PROMETHEUS && text && size);
  *text = metrics->result.text;
  *size = metrics->result.size;
  return NULL;
}

Error* TRITONSERVER_MetricsDelete(TRITONSERVER_Metrics* metrics) {
  if (metrics) free(metrics->result.text);
  free(metrics);
  return NULL;
}

Error* TRITONSERVER_ResponseAllocatorNew(
    Allocator** allocator, TRITONSERVER_ResponseAllocatorAllocFn_t alloc,
    TRITONSERVER_ResponseAllocatorReleaseFn_t release, TRITONSERVER_ResponseAllocatorStartFn_t start) {
  REQUIRE(allocator && alloc);
  ALLOCATED(*allocator = malloc(sizeof **allocator));
  **allocator = (Allocator){alloc, release, start};
  return NULL;
}

Error* TRITONSERVER_ResponseAllocatorSetQueryFunction(
    Allocator* allocator, TRITONSERVER_ResponseAllocatorQueryFn_t query) {
  REQUIRE(allocator);
  (void)query;
  return NULL;
}

Error* TRITONSERVER_ResponseAllocatorDelete(Allocator* allocator) {
  free(allocator);
  return NULL;
}
