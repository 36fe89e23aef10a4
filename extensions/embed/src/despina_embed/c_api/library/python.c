/* Starts the Python that the library was built for, and calls into it from any thread. It is never finalised. */
#include "library.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>

/* Written by the build: PYTHON_EXECUTABLE and PYTHON_LIBRARY. */
#include "environment.h"

atomic_bool exiting;

static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_key_t thread_state;
static pid_t first_process;
static PyObject* exports;
static Error* why_not_started;

static PyStatus initialize(void) {
  /* The locale, the C streams and the signals are the host's. */
  PyPreConfig early;
  PyPreConfig_InitPythonConfig(&early);
  early.configure_locale = 0;
  early.utf8_mode = 1;
  PyStatus status = Py_PreInitialize(&early);
  if (PyStatus_Exception(status)) return status;
  PyConfig config;
  PyConfig_InitPythonConfig(&config);
  config.install_signal_handlers = config.configure_c_stdio = config.buffered_stdio = config.parse_argv = 0;
  /* From this Python finds its environment, and the server starts its workers with it. */
  status = PyConfig_SetBytesString(&config, &config.executable, PYTHON_EXECUTABLE);
  if (!PyStatus_Exception(status)) status = Py_InitializeFromConfig(&config);
  PyConfig_Clear(&config);
  return status;
}

static void import_exports(bool own_python) {
  static PyMethodDef method = {"deliver", deliver, METH_O, NULL};
  PyObject* module = PyImport_ImportModule("despina_embed.c_api.exports");
  PyObject* function = module ? PyCFunction_New(&method, NULL) : NULL;
  PyObject* done = function ? PyObject_CallMethod(module, "connect", "Nis", function, own_python, SOURCE_DIGEST) : NULL;
  if (done) {
    exports = module;
    Py_DECREF(done);
    return;
  }
  Error* error = caught();
  why_not_started = failure(
      TRITONSERVER_ERROR_INTERNAL, "cannot use Despina in the environment of %s: %s; run despina build-c-api again",
      PYTHON_EXECUTABLE, error->message);
  TRITONSERVER_ErrorDelete(error);
}

static void end_thread_state(void* state) {
  if (!Py_IsInitialized()) return; /* A host that is a Python program may have finalised it. */
  PyEval_RestoreThread(state);
  PyThreadState_Clear(state);
  PyThreadState_DeleteCurrent();
}

static void start(void) {
  first_process = getpid();
  pthread_key_create(&thread_state, end_thread_state);
  if (Py_IsInitialized()) {
    PyGILState_STATE state = PyGILState_Ensure();
    import_exports(false);
    PyGILState_Release(state);
    return;
  }
  /* Extension modules expect Python's symbols to be global, and the host may have loaded this library as local. */
  dlopen(PYTHON_LIBRARY, RTLD_NOW | RTLD_GLOBAL | RTLD_NOLOAD);
  /* Importing the module `signal` takes over a SIGINT that has no handler, whatever the config says. */
  struct sigaction interrupt;
  sigaction(SIGINT, NULL, &interrupt);
  PyStatus status = initialize();
  if (PyStatus_Exception(status)) {
    why_not_started = failure(
        TRITONSERVER_ERROR_INTERNAL, "cannot start %s: %s", PYTHON_EXECUTABLE, status.err_msg ? status.err_msg : "");
    return;
  }
  Py_XDECREF(PyImport_ImportModule("signal"));
  sigaction(SIGINT, &interrupt, NULL);
  import_exports(true);
  PyEval_SaveThread();
}

Error* enter_python(PyGILState_STATE* state) {
  pthread_once(&once, start);
  if (why_not_started) return failure(why_not_started->code, "%s", why_not_started->message);
  if (!PyGILState_GetThisThreadState()) {
    /* Python would make and free a state for this thread at every call. This one lasts as long as the thread. */
    PyGILState_Ensure();
    pthread_setspecific(thread_state, PyEval_SaveThread());
  }
  *state = PyGILState_Ensure();
  return NULL;
}

Error* caught(void) {
  PyObject *type, *exception, *traceback;
  PyErr_Fetch(&type, &exception, &traceback);
  PyErr_NormalizeException(&type, &exception, &traceback);
  if (exception && traceback) PyException_SetTraceback(exception, traceback);
  int code = TRITONSERVER_ERROR_INTERNAL;
  const char* message = "an exception could not be described";
  PyObject* told = exports ? PyObject_CallMethod(exports, "explain", "O", exception) : PyObject_Str(exception);
  if (told && exports) PyArg_ParseTuple(told, "iy", &code, &message);
  if (told && !exports) PyArg_Parse(told, "s", &message);
  PyErr_Clear();
  Error* error = failure((TRITONSERVER_Error_Code)code, "%s", message);
  Py_XDECREF(told);
  Py_XDECREF(type);
  Py_XDECREF(exception);
  Py_XDECREF(traceback);
  return error;
}

static Error* read_result(PyObject* value, Result* result) {
  *result = (Result){0};
  if (PyLong_Check(value)) result->number = PyLong_AsLongLong(value);
  if (PyBytes_Check(value)) {
    result->size = (size_t)PyBytes_GET_SIZE(value);
    ALLOCATED(result->text = copy_of(PyBytes_AS_STRING(value), result->size));
  }
  return NULL;
}

Error* call(Result* result, const char* function, const char* format, ...) {
  PyGILState_STATE state;
  Error* error = enter_python(&state);
  if (error) return error;
  va_list values;
  va_start(values, format);
  PyObject* arguments = Py_VaBuildValue(format, values);
  va_end(values);
  PyObject* callable = arguments ? PyObject_GetAttrString(exports, function) : NULL;
  PyObject* value = callable ? PyObject_CallObject(callable, arguments) : NULL;
  if (!value) error = caught();
  if (value && result) error = read_result(value, result);
  Py_XDECREF(value);
  Py_XDECREF(callable);
  Py_XDECREF(arguments);
  PyGILState_Release(state);
  return error;
}

static void stop_servers(void) {
  /* A forked child has none of the server's threads. */
  if (getpid() != first_process || !Py_IsInitialized() || atomic_exchange(&exiting, true)) return;
  TRITONSERVER_ErrorDelete(call(NULL, "abandon_servers", "()"));
}

/* Handlers run in reverse order, so this one comes before those of the runtimes that have been loaded so far. */
void stop_servers_at_exit(void) { atexit(stop_servers); }
