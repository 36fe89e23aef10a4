/* Each setter passes its name and its arguments to despina_embed/c_api/options.py. */
#include "library.h"

typedef TRITONSERVER_ServerOptions Options;

Error* TRITONSERVER_ServerOptionsNew(Options** options) {
  REQUIRE(options);
  Result made;
  Error* error = call(&made, "new_options", "()");
  if (!error) *options = (Options*)(uintptr_t)made.number;
  return error;
}

Error* TRITONSERVER_ServerOptionsDelete(Options* options) {
  return call(NULL, "delete_options", "(K)", NUMBER(options));
}

#define SET(name, format, ...) return call(NULL, "set_option", "(Ks" format ")", NUMBER(options), name, __VA_ARGS__)

#define TEXT(name) \
  Error* TRITONSERVER_ServerOptionsSet##name(Options* options, const char* value) { SET(#name, "s", value); }
#define WHOLE(name, type) \
  Error* TRITONSERVER_ServerOptionsSet##name(Options* options, type value) { SET(#name, "L", (long long)value); }
#define KEYED(name)                                                              \
  Error* TRITONSERVER_ServerOptionsSet##name(                                    \
      Options* options, const char* scope, const char* key, const char* value) { \
    SET(#name, "sss", scope, key, value);                                        \
  }

TEXT(BackendDirectory)
TEXT(CacheDirectory)
TEXT(LogFile)
TEXT(ModelConfigName)
TEXT(ModelRepositoryPath)
TEXT(RepoAgentDirectory)
TEXT(ServerId)
TEXT(StartupModel)

WHOLE(CpuMetrics, bool)
WHOLE(EnablePeerAccess, bool)
WHOLE(ExitOnError, bool)
WHOLE(GpuMetrics, bool)
WHOLE(LogError, bool)
WHOLE(LogInfo, bool)
WHOLE(LogWarn, bool)
WHOLE(Metrics, bool)
WHOLE(ModelNamespacing, bool)
WHOLE(StrictModelConfig, bool)
WHOLE(StrictReadiness, bool)

WHOLE(BufferManagerThreadCount, unsigned)
WHOLE(ExitTimeout, unsigned)
WHOLE(LogVerbose, int)
WHOLE(MetricsInterval, uint64_t)
WHOLE(ModelLoadRetryCount, unsigned)
WHOLE(ModelLoadThreadCount, unsigned)
WHOLE(PinnedMemoryPoolByteSize, uint64_t)

WHOLE(LogFormat, TRITONSERVER_LogFormat)
WHOLE(ModelControlMode, TRITONSERVER_ModelControlMode)
WHOLE(RateLimiterMode, TRITONSERVER_RateLimitMode)

KEYED(BackendConfig)
KEYED(HostPolicy)
KEYED(MetricsConfig)

Error* TRITONSERVER_ServerOptionsSetMinSupportedComputeCapability(Options* options, double capability) {
  SET("MinSupportedComputeCapability", "d", capability);
}

Error* TRITONSERVER_ServerOptionsSetCudaMemoryPoolByteSize(Options* options, int gpu, uint64_t size) {
  SET("CudaMemoryPoolByteSize", "iK", gpu, (unsigned long long)size);
}

Error* TRITONSERVER_ServerOptionsSetCacheConfig(Options* options, const char* cache, const char* json) {
  SET("CacheConfig", "ss", cache, json);
}

Error* TRITONSERVER_ServerOptionsSetModelLoadDeviceLimit(
    Options* options, TRITONSERVER_InstanceGroupKind kind, int device, double fraction) {
  SET("ModelLoadDeviceLimit", "iid", kind, device, fraction);
}

Error* TRITONSERVER_ServerOptionsAddRateLimiterResource(Options* options, const char* name, size_t count, int gpu) {
  SET("RateLimiterResource", "sKi", name, (unsigned long long)count, gpu);
}
