/* The rest of Triton's functions. They exist so that a program which mentions one still links and loads.
 *
 * None reads its arguments, so one definition suits every signature. The header does not declare them.
 */
#include "library.h"

#pragma GCC visibility push(default)

#define REFUSAL(name) "TRITONSERVER_" #name " is not supported by Despina"
#define UNSUPPORTED(name) \
  Error* TRITONSERVER_##name(void) { return TRITONSERVER_ErrorNew(TRITONSERVER_ERROR_UNSUPPORTED, REFUSAL(name)); }

/* These three cannot return an error. */
const char* TRITONSERVER_InferenceTraceActivityString(void) { return REFUSAL(InferenceTraceActivityString); }
const char* TRITONSERVER_InferenceTraceLevelString(void) { return REFUSAL(InferenceTraceLevelString); }
bool TRITONSERVER_LogIsEnabled(void) { return false; }

UNSUPPORTED(BufferAttributesByteSize)
UNSUPPORTED(BufferAttributesCudaIpcHandle)
UNSUPPORTED(BufferAttributesDelete)
UNSUPPORTED(BufferAttributesMemoryType)
UNSUPPORTED(BufferAttributesMemoryTypeId)
UNSUPPORTED(BufferAttributesNew)
UNSUPPORTED(BufferAttributesSetByteSize)
UNSUPPORTED(BufferAttributesSetCudaIpcHandle)
UNSUPPORTED(BufferAttributesSetMemoryType)
UNSUPPORTED(BufferAttributesSetMemoryTypeId)
UNSUPPORTED(GetMetricFamilyKind)
UNSUPPORTED(GetMetricKind)
UNSUPPORTED(InferenceRequestAddRawInput)
UNSUPPORTED(InferenceRequestAppendInputDataWithBufferAttributes)
UNSUPPORTED(InferenceRequestAppendInputDataWithHostPolicy)
UNSUPPORTED(InferenceRequestCorrelationId)
UNSUPPORTED(InferenceRequestCorrelationIdString)
UNSUPPORTED(InferenceRequestFlags)
UNSUPPORTED(InferenceRequestPriority)
UNSUPPORTED(InferenceRequestPriorityUInt64)
UNSUPPORTED(InferenceRequestSetPriority)
UNSUPPORTED(InferenceRequestTimeoutMicroseconds)
UNSUPPORTED(InferenceTraceContext)
UNSUPPORTED(InferenceTraceDelete)
UNSUPPORTED(InferenceTraceId)
UNSUPPORTED(InferenceTraceModelName)
UNSUPPORTED(InferenceTraceModelVersion)
UNSUPPORTED(InferenceTraceNew)
UNSUPPORTED(InferenceTraceParentId)
UNSUPPORTED(InferenceTraceReportActivity)
UNSUPPORTED(InferenceTraceRequestId)
UNSUPPORTED(InferenceTraceSetContext)
UNSUPPORTED(InferenceTraceSpawnChildTrace)
UNSUPPORTED(InferenceTraceTensorNew)
UNSUPPORTED(LogMessage)
UNSUPPORTED(MessageNewFromSerializedJson)
UNSUPPORTED(MetricArgsDelete)
UNSUPPORTED(MetricArgsNew)
UNSUPPORTED(MetricArgsSetHistogram)
UNSUPPORTED(MetricDelete)
UNSUPPORTED(MetricFamilyDelete)
UNSUPPORTED(MetricFamilyNew)
UNSUPPORTED(MetricIncrement)
UNSUPPORTED(MetricNew)
UNSUPPORTED(MetricNewWithArgs)
UNSUPPORTED(MetricObserve)
UNSUPPORTED(MetricSet)
UNSUPPORTED(MetricValue)
UNSUPPORTED(ResponseAllocatorSetBufferAttributesFunction)
UNSUPPORTED(ServerOptionsSetCudaVirtualAddressSize)
UNSUPPORTED(ServerOptionsSetResponseCacheByteSize)
UNSUPPORTED(ServerSetExitTimeout)
