// A libamdhip64 whose GPUs' memory is the host's. It is compiled against HIP's own headers, so a
// signature, a structure or a constant that the launcher has wrong shows as a wrong value here.
#include <hip/hip_runtime_api.h>

#include <cstdlib>
#include <cstring>

namespace {

// Told of each call: its name, the current device and its arguments. A result of 0 lets it go on.
using Observer = int (*)(const char* name, int device, const uint64_t* arguments, int count);

Observer observer;
int devices, occupancy;
char architecture[256];
thread_local int current;
thread_local hipError_t last_error;
constexpr uint64_t kModule = 0x1100000000, kFunction = 0x2200000000;  // wider than an int
uint64_t last_event = 0x3300000000;

template <class... Arguments>
hipError_t tell(const char* name, Arguments... arguments) {
  const uint64_t words[] = {(uint64_t)arguments..., 0};
  const int status = observer ? observer(name, current, words, sizeof...(arguments)) : 0;
  return status ? last_error = hipError_t(status) : hipSuccess;
}

hipError_t refuse(hipError_t status) { return last_error = status; }

}  // namespace

extern "C" {

void configure(Observer new_observer, int new_devices, const char* name, int new_occupancy) {
  observer = new_observer, devices = new_devices, occupancy = new_occupancy, current = 0;
  strcpy(architecture, name);
}

hipError_t hipGetDeviceCount(int* count) {
  *count = devices;
  return devices ? hipSuccess : hipErrorNoDevice;
}

hipError_t hipGetDevice(int* device) {
  *device = current;
  return tell(__func__);
}

hipError_t hipSetDevice(int device) {
  if (device >= devices) return refuse(hipErrorInvalidDevice);
  const hipError_t status = tell(__func__, device);
  if (status == hipSuccess) current = device;
  return status;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device) {
  if (device >= devices) return refuse(hipErrorInvalidDevice);
  memset(properties, 0x55, sizeof *properties);
  strcpy(properties->name, "Stand-in");
  strcpy(properties->gcnArchName, architecture);
  properties->multiProcessorCount = 3 + device;
  return tell("hipGetDeviceProperties", sizeof *properties);
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  *module = hipModule_t(kModule);
  return tell(__func__, image);
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  if (module != hipModule_t(kModule)) return refuse(hipErrorInvalidHandle);
  *function = hipFunction_t(kFunction);
  return tell(__func__, name);
}

hipError_t hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, hipFunction_t function,
                                                              int threads, size_t dynamic_lds) {
  if (function != hipFunction_t(kFunction)) return refuse(hipErrorInvalidHandle);
  *blocks = occupancy;
  return tell(__func__, threads, dynamic_lds);
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned grid_x, unsigned grid_y,
                                 unsigned grid_z, unsigned block_x, unsigned block_y,
                                 unsigned block_z, unsigned dynamic_lds, hipStream_t stream,
                                 void** parameters, void** extra) {
  if (function != hipFunction_t(kFunction)) return refuse(hipErrorInvalidHandle);
  if (parameters || !extra || extra[0] != HIP_LAUNCH_PARAM_BUFFER_POINTER ||
      extra[2] != HIP_LAUNCH_PARAM_BUFFER_SIZE || extra[4] != HIP_LAUNCH_PARAM_END)
    return refuse(hipErrorInvalidValue);
  return tell(__func__, grid_x, grid_y, grid_z, block_x, block_y, block_z, dynamic_lds, stream,
              extra[1], *static_cast<size_t*>(extra[3]));
}

hipError_t hipMalloc(void** memory, size_t size) {
  if (posix_memalign(memory, 256, size)) return refuse(hipErrorOutOfMemory);
  return tell(__func__, *memory, size);
}

hipError_t hipFree(void* memory) {
  const hipError_t status = tell(__func__, memory);
  free(memory);
  return status;
}

hipError_t hipMemcpyHtoD(hipDeviceptr_t destination, const void* source, size_t size) {
  memcpy(destination, source, size);
  return tell(__func__);
}

hipError_t hipMemcpyDtoH(void* destination, hipDeviceptr_t source, size_t size) {
  memcpy(destination, source, size);
  return tell(__func__);
}

hipError_t hipStreamSynchronize(hipStream_t stream) { return tell(__func__, stream); }

hipError_t hipMemsetAsync(void* memory, int value, size_t size, hipStream_t stream) {
  return tell(__func__, memory, value, size, stream);
}

hipError_t hipEventCreate(hipEvent_t* event) {
  *event = hipEvent_t(++last_event);
  return tell(__func__, *event);
}

hipError_t hipEventDestroy(hipEvent_t event) { return tell(__func__, event); }

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  return tell(__func__, event, stream);
}

hipError_t hipEventElapsedTime(float* milliseconds, hipEvent_t start, hipEvent_t stop) {
  *milliseconds = 2.5;
  return tell(__func__, start, stop);
}

hipError_t hipGetLastError() {
  const hipError_t status = last_error;
  last_error = hipSuccess;
  return status;
}

const char* hipGetErrorName(hipError_t status) {
  switch (status) {
    case hipErrorNoDevice: return "hipErrorNoDevice";
    case hipErrorInvalidDevice: return "hipErrorInvalidDevice";
    case hipErrorLaunchFailure: return "hipErrorLaunchFailure";
    default: return "hipErrorUnknown";
  }
}

}  // extern "C"
