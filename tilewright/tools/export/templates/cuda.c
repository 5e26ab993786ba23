#include <cuda.h>

enum { THREADS = $threads, SHARED_BYTES = $scratch_bytes, MAPS = $map_count, MAP_RANK = 5 };
// Blocks that share loads, and whether the kernel may start early: it waits for the previous one.
enum { CLUSTER = $cluster, DEPENDENT_LAUNCH = $dependent_launch };

// These are at the end of this file. Where there is no PTX, it is an empty string.
static const unsigned char binary[$binary_bytes] __attribute__((aligned(16)));
static const unsigned char ptx[$ptx_bytes];

// A TMA descriptor that each launch builds over a view.
static const struct tensor_map {
  const struct view *view;
  CUtensorMapDataType type;
  CUtensorMapSwizzle swizzle;
  int rank, axes[MAP_RANK];  // the one with unit stride comes first
  cuuint32_t box[MAP_RANK];
  // Lets a copy stop at any row. The map has the view's columns and one box of rows, and then the
  // two digits of an offset by which the kernel moves those rows.
  bool clipped;
} tensor_maps[] = {
$tensor_maps    {0},
};

struct ${name}_kernel {
  CUdevice device;
  CUcontext context;  // for threads that have none on this device
  CUlibrary module;   // it belongs to no context
  CUkernel entry;
  int blocks;  // as many as can be resident: the kernel walks its own grid
};

static const char *driver_status(int status) {
  const char *name = NULL;
  return cuGetErrorName((CUresult)status, &name) ? "an unknown status" : name;
}

#define TRY(call)                                                                   \
  do {                                                                              \
    int answer = (int)(call);                                                       \
    if (answer) return fail(answer, "%s failed: %s", #call, driver_status(answer)); \
  } while (0)

// The driver may refuse an image at any of these steps.
static CUresult load_image(${name}_kernel *kernel, const void *image, CUfunction *function) {
  CUlibrary module;
  CUresult status = cuLibraryLoadData(&module, image, NULL, NULL, 0, NULL, NULL, 0);
  if (status) return status;
  status = cuLibraryGetKernel(&kernel->entry, module, $entry);
  if (!status)
    status = cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, SHARED_BYTES,
                                  kernel->entry, kernel->device);
  if (!status) status = cuKernelGetFunction(function, kernel->entry);
  if (status)
    cuLibraryUnload(module);
  else
    kernel->module = module;
  return status;
}

static CUlaunchConfig configuration(int blocks, CUstream stream, CUlaunchAttribute attributes[2]) {
  CUlaunchConfig config = {blocks, 1, 1, THREADS, 1, 1, SHARED_BYTES, stream, attributes, 0};
  if (CLUSTER > 1)
    attributes[config.numAttrs++] = (CUlaunchAttribute){
        .id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value.clusterDim = {CLUSTER, 1, 1}};
  if (DEPENDENT_LAUNCH)
    attributes[config.numAttrs++] =
        (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                            .value.programmaticStreamSerializationAllowed = 1};
  return config;
}

static int prepare(${name}_kernel *kernel) {
  CUdevice device;
  int shared_bytes, multiprocessors, resident;
  TRY(cuCtxGetDevice(&device));
  kernel->device = device;
  TRY(cuCtxGetCurrent(&kernel->context));
  TRY(cuDeviceGetAttribute(&multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device));
  TRY(cuDeviceGetAttribute(&shared_bytes, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
                           device));
  if (shared_bytes < SHARED_BYTES)
    return fail(TW_ERROR_DEVICE,
                "the kernel needs %d bytes of shared memory, and this GPU has %d; export it for "
                "this GPU's target",
                SHARED_BYTES, shared_bytes);

  CUfunction function = NULL;
  CUresult loading = load_image(kernel, binary, &function);
  if (loading && *ptx) loading = load_image(kernel, ptx, &function);  // a later major version
  if (loading)
    return fail((int)loading, "cannot load code for $target on this GPU: %s",
                driver_status((int)loading));
  TRY(cuOccupancyMaxActiveBlocksPerMultiprocessor(&resident, function, THREADS, SHARED_BYTES));
  if (!resident)
    return fail(TW_ERROR_DEVICE,
                "a block of %d threads and %d bytes of shared memory does not fit this GPU; use "
                "fewer warps or stages",
                THREADS, SHARED_BYTES);
  kernel->blocks = multiprocessors * resident;
  if (CLUSTER > 1) {  // a cluster's blocks must lie near each other, so fewer may fit
    CUlaunchAttribute attributes[2];
    CUlaunchConfig config = configuration(CLUSTER, NULL, attributes);
    TRY(cuOccupancyMaxActiveClusters(&resident, function, &config));
    kernel->blocks = CLUSTER * resident;
  }
  return TW_OK;
}

static int encode(CUtensorMap *encoded, const struct tensor_map *map, int64_t *words) {
  struct array x = array_of(map->view, words);
  cuuint64_t sizes[MAP_RANK] = {0}, steps[MAP_RANK] = {0};
  const cuuint32_t every_element[MAP_RANK] = {1, 1, 1, 1, 1};
  for (int i = 0; i < map->rank; i++) {
    sizes[i] = (cuuint64_t)x.sizes[map->axes[i]];
    steps[i] = (cuuint64_t)x.strides[map->axes[i]] * x.view->width;
  }
  if (map->clipped) {
    sizes[1] = map->box[1];
    sizes[2] = sizes[3] = $digit_size;
    steps[2] = $low_stride;
    steps[3] = $high_stride;
  }
  CUresult status = cuTensorMapEncodeTiled(
      encoded, map->type, map->rank, (void *)(uintptr_t)x.address, sizes, steps + 1, map->box,
      every_element, CU_TENSOR_MAP_INTERLEAVE_NONE, map->swizzle,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status)
    return fail((int)status, "cannot map '%s' for TMA: %s", x.view->name,
                driver_status((int)status));
  return TW_OK;
}

static int enqueue(${name}_kernel *kernel, CUstream stream, int64_t *words) {
  // In C99, cuda.h does not align a CUtensorMap, and the driver needs that.
  CUtensorMap encoded[MAPS + 1] __attribute__((aligned(128)));
  void *parameters[MAPS + WORDS + 1];
  for (int i = 0; i < MAPS; i++) {
    int status = encode(&encoded[i], &tensor_maps[i], words);
    if (status) return status;
    parameters[i] = &encoded[i];
  }
  for (int i = 0; i < WORDS; i++) parameters[MAPS + i] = &words[i];
  CUlaunchAttribute attributes[2];
  CUlaunchConfig config = configuration(kernel->blocks, stream, attributes);
  TRY(cuLaunchKernelEx(&config, (CUfunction)kernel->entry, parameters, NULL));
  return TW_OK;
}

static int run(${name}_kernel *kernel, CUstream stream, int64_t *words) {
  // Each context has a default stream of its own, so changing it would lose the caller's order.
  CUdevice device;
  if (!cuCtxGetDevice(&device) && device == kernel->device) return enqueue(kernel, stream, words);
  CUcontext popped;
  TRY(cuCtxPushCurrent(kernel->context));
  int status = enqueue(kernel, stream, words);
  cuCtxPopCurrent(&popped);
  return status;
}

static int release(${name}_kernel *kernel) {
  TRY(cuLibraryUnload(kernel->module));
  return TW_OK;
}

$gpu_handle
