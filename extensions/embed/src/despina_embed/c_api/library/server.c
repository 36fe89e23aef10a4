/* The server's control calls. Each is one call into Python. */
#include "library.h"

typedef TRITONSERVER_Message Message;

/* The format and the arguments that name a version of a model. */
#define MODEL "KsL"
#define OF_MODEL NUMBER(server), model, (long long)version

/* The body of a function whose result is a number, or a new object that holds text. */
#define RETURN_NUMBER(target, type, ...)            \
  REQUIRE(target);                                  \
  Result result = {0};                              \
  Error* error = call(&result, __VA_ARGS__);        \
  *target = (type)(uintptr_t)result.number;         \
  return error
#define RETURN_TEXT(target, ...)                        \
  REQUIRE(target);                                      \
  ALLOCATED(*target = malloc(sizeof **target));         \
  Error* error = call(&(*target)->result, __VA_ARGS__); \
  if (error) {                                          \
    free(*target);                                      \
    *target = NULL;                                     \
  }                                                     \
  return error

static Error* new_server(Server** server, TRITONSERVER_ServerOptions* options) {
  RETURN_NUMBER(server, Server*, "new_server", "(K)", NUMBER(options));
}

Error* TRITONSERVER_ServerNew(Server** server, TRITONSERVER_ServerOptions* options) {
  REQUIRE(server);
  Error* error = new_server(server, options);
  if (!error) stop_servers_at_exit();
  return error;
}

Error* TRITONSERVER_ServerStop(Server* server) { return call(NULL, "stop_server", "(K)", NUMBER(server)); }

Error* TRITONSERVER_ServerDelete(Server* server) { return call(NULL, "delete_server", "(K)", NUMBER(server)); }

Error* TRITONSERVER_ServerIsLive(Server* server, bool* live) {
  RETURN_NUMBER(live, bool, "is_live", "(K)", NUMBER(server));
}

Error* TRITONSERVER_ServerIsReady(Server* server, bool* ready) {
  RETURN_NUMBER(ready, bool, "is_ready", "(K)", NUMBER(server));
}

Error* TRITONSERVER_ServerMetadata(Server* server, Message** metadata) {
  RETURN_TEXT(metadata, "server_metadata", "(K)", NUMBER(server));
}

Error* TRITONSERVER_ServerMetrics(Server* server, TRITONSERVER_Metrics** metrics) {
  RETURN_TEXT(metrics, "metrics", "(K)", NUMBER(server));
}

Error* TRITONSERVER_ServerModelIsReady(Server* server, const char* model, int64_t version, bool* ready) {
  REQUIRE(model);
  RETURN_NUMBER(ready, bool, "model_is_ready", "(" MODEL ")", OF_MODEL);
}

Error* TRITONSERVER_ServerModelMetadata(Server* server, const char* model, int64_t version, Message** metadata) {
  REQUIRE(model);
  RETURN_TEXT(metadata, "model_metadata", "(" MODEL ")", OF_MODEL);
}

Error* TRITONSERVER_ServerModelStatistics(Server* server, const char* model, int64_t version, Message** statistics) {
  REQUIRE(model);
  RETURN_TEXT(statistics, "model_statistics", "(" MODEL ")", OF_MODEL);
}

Error* TRITONSERVER_ServerModelConfig(
    Server* server, const char* model, int64_t version, uint32_t config_version, Message** config) {
  REQUIRE(model);
  RETURN_TEXT(config, "model_config", "(" MODEL "I)", OF_MODEL, config_version);
}

Error* TRITONSERVER_ServerModelBatchProperties(
    Server* server, const char* model, int64_t version, uint32_t* flags, void** reserved) {
  REQUIRE(model);
  if (reserved) *reserved = NULL;
  RETURN_NUMBER(flags, uint32_t, "batch_properties", "(" MODEL ")", OF_MODEL);
}

Error* TRITONSERVER_ServerModelTransactionProperties(
    Server* server, const char* model, int64_t version, uint32_t* flags, void** reserved) {
  REQUIRE(model);
  if (reserved) *reserved = NULL;
  RETURN_NUMBER(flags, uint32_t, "transaction_properties", "(" MODEL ")", OF_MODEL);
}

Error* TRITONSERVER_ServerModelIndex(Server* server, uint32_t flags, Message** index) {
  RETURN_TEXT(index, "model_index", "(Ki)", NUMBER(server), (flags & TRITONSERVER_INDEX_FLAG_READY) != 0);
}

static Error* call_with_parameters(
    const char* function, Server* server, const char* name, const TRITONSERVER_Parameter** parameters, uint64_t count) {
  PyGILState_STATE state;
  Error* error = enter_python(&state);
  if (error) return error;
  PyObject* list = PyList_New(0);
  for (uint64_t index = 0; list && index < count; index++) append(&list, describe_parameter(parameters[index]));
  error = list ? call(NULL, function, "(KsN)", NUMBER(server), name, list) : caught();
  PyGILState_Release(state);
  return error;
}

Error* TRITONSERVER_ServerLoadModel(Server* server, const char* model) {
  REQUIRE(model);
  return call_with_parameters("load_model", server, model, NULL, 0);
}

Error* TRITONSERVER_ServerLoadModelWithParameters(
    Server* server, const char* model, const TRITONSERVER_Parameter** parameters, uint64_t count) {
  REQUIRE(model);
  for (uint64_t index = 0; index < count; index++) REQUIRE(parameters && parameters[index]);
  return call_with_parameters("load_model", server, model, parameters, count);
}

Error* TRITONSERVER_ServerUnloadModel(Server* server, const char* model) {
  REQUIRE(model);
  return call(NULL, "unload_model", "(Ksi)", NUMBER(server), model, false);
}

Error* TRITONSERVER_ServerUnloadModelAndDependents(Server* server, const char* model) {
  REQUIRE(model);
  return call(NULL, "unload_model", "(Ksi)", NUMBER(server), model, true);
}

Error* TRITONSERVER_ServerPollModelRepository(Server* server) { return call(NULL, "poll", "(K)", NUMBER(server)); }

Error* TRITONSERVER_ServerRegisterModelRepository(
    Server* server, const char* path, const TRITONSERVER_Parameter** names, uint32_t count) {
  REQUIRE(path);
  for (uint32_t index = 0; index < count; index++) REQUIRE(names && names[index]);
  return call_with_parameters("register_repository", server, path, names, count);
}

Error* TRITONSERVER_ServerUnregisterModelRepository(Server* server, const char* path) {
  REQUIRE(path);
  return call(NULL, "unregister_repository", "(Ks)", NUMBER(server), path);
}
