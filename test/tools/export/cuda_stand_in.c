// A libcuda that runs nothing, and whose memory is the host's. It is compiled against cuda.h, and
// writes the calls that matter into `calls`.
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

char calls[1 << 16];
int shared_bytes = 227 * 1024, resident = 2, launch_status, parameter_count;
static __thread CUcontext contexts[8];
static __thread int depth;

#define NOTE(...) snprintf(calls + strlen(calls), 200, __VA_ARGS__)
#define DONE(result) return (result), CUDA_SUCCESS

static int context(void) { return (int)(uintptr_t)contexts[depth]; }

CUresult cuInit(unsigned flags) { DONE((void)flags); }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { DONE(*device = ordinal); }
CUresult cuCtxPushCurrent(CUcontext pushed) { DONE(contexts[++depth] = pushed); }
CUresult cuCtxPopCurrent(CUcontext *popped) { DONE(*popped = contexts[depth--]); }
CUresult cuCtxGetCurrent(CUcontext *current) { DONE(*current = contexts[depth]); }
CUresult cuStreamSynchronize(CUstream stream) { DONE((void)stream); }
CUresult cuMemAlloc(CUdeviceptr *memory, size_t bytes) { DONE(*memory = (uintptr_t)malloc(bytes)); }

CUresult cuDevicePrimaryCtxRetain(CUcontext *primary, CUdevice device) {
  DONE(*primary = (CUcontext)(uintptr_t)(100 + device));
}

CUresult cuCtxGetDevice(CUdevice *device) {
  *device = context() % 100;  // 100 is the first GPU's primary context, and 200 another of its
  return depth ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  DONE(*stream = (CUstream)(uintptr_t)(7 + flags));
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes) {
  DONE(memcpy((void *)(uintptr_t)to, from, bytes));
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes) {
  DONE(memcpy(to, (void *)(uintptr_t)from, bytes));
}

CUresult cuGetErrorName(CUresult status, const char **name) {
  static __thread char text[32];
  snprintf(text, sizeof text, "CUDA error %d", (int)status);
  DONE(*name = text);
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  DONE(*value = attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT ? 10 + device : shared_bytes);
}

CUresult cuLibraryLoadData(CUlibrary *library, const void *image, CUjit_option *options,
                           void **values, unsigned count, CUlibraryOption *more_options,
                           void **more_values, unsigned more) {
  NOTE("load %.9s in %d\n", (const char *)image, context());
  *library = (CUlibrary)(uintptr_t)(strncmp(image, "old cubin", 9) ? 1 : 2);
  (void)options, (void)values, (void)more_options, (void)more_values;
  return count || more ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuLibraryUnload(CUlibrary library) { DONE(NOTE("unload %d\n", (int)(uintptr_t)library)); }

CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name) {
  NOTE("find %s\n", name);
  DONE(*kernel = (CUkernel)library);
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel,
                              CUdevice device) {
  DONE(NOTE("set %d of %d to %d on %d\n", (int)attribute, !!kernel, value, device));
}

// Loading is lazy, so only this finds that the code does not fit.
CUresult cuKernelGetFunction(CUfunction *function, CUkernel kernel) {
  *function = (CUfunction)3;
  return kernel == (CUkernel)1 ? CUDA_SUCCESS : CUDA_ERROR_NO_BINARY_FOR_GPU;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction function, int threads,
                                                     size_t shared) {
  DONE(*blocks = function && threads && shared ? resident : 1);
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                void *address, const cuuint64_t *sizes, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  NOTE("map %p type %d swizzle %d modes %d %d %d", address, type, swizzle, interleave, promotion,
       fill);
  for (cuuint32_t i = 0; i < rank; i++)
    NOTE(" | %lu %lu %u %u", sizes[i], i ? strides[i - 1] : 0, box[i], steps[i]);
  NOTE("\n");
  memcpy(map, &address, sizeof address);
  return (uintptr_t)map % 64 || !strides ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveClusters(int *clusters, CUfunction function,
                                      const CUlaunchConfig *config) {
  DONE(*clusters = function && config->numAttrs ? 60 : 0);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **parameters,
                          void **extra) {
  NOTE("launch %ux%ux%u of %ux%ux%u with %u on %p in %d", c->gridDimX, c->gridDimY, c->gridDimZ,
       c->blockDimX, c->blockDimY, c->blockDimZ, c->sharedMemBytes, (void *)c->hStream, context());
  for (const CUlaunchAttribute *x = c->attrs; x < c->attrs + c->numAttrs; x++) {
    if (x->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
      NOTE(" by %ux%ux%u", x->value.clusterDim.x, x->value.clusterDim.y, x->value.clusterDim.z);
    if (x->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      NOTE(" early %d", x->value.programmaticStreamSerializationAllowed);
  }
  NOTE(":");
  for (int i = 0; i < parameter_count; i++) NOTE(" %ld", *(int64_t *)parameters[i]);
  NOTE("\n");
  // A function, unlike a kernel, would belong to one context.
  return function == (CUfunction)1 && !extra ? (CUresult)launch_status : CUDA_ERROR_INVALID_VALUE;
}
