// An allocator for PyTorch that leaves the addresses around each tensor unmapped. A mapping is
// coarse, so a tensor touches one of its two fences: the one that FENCE names, "start" or "end".

#include <assert.h>
#include <cuda.h>
#include <stdlib.h>
#include <string.h>

#define MUST(call) assert((call) == CUDA_SUCCESS)

static const size_t PAGE = 2 << 20, GAP = 64 << 20, ALIGNMENT = 16;

static size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

void *allocate(size_t size, int device, CUstream stream) {
  (void)stream;
  if (!size) return NULL;
  size_t mapped = round_up(size, PAGE);
  CUmemLocation location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device};
  CUmemAllocationProp kind = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = location};
  CUmemAccessDesc access = {.location = location, .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUmemGenericAllocationHandle memory;
  CUdeviceptr start;
  MUST(cuMemAddressReserve(&start, GAP + mapped + GAP, PAGE, 0, 0));
  start += GAP;
  MUST(cuMemCreate(&memory, mapped, &kind, 0));
  MUST(cuMemMap(start, mapped, 0, memory, 0));
  MUST(cuMemRelease(memory));  // the mapping keeps it
  MUST(cuMemSetAccess(start, mapped, &access, 1));
  if (!strcmp(getenv("FENCE"), "end")) start += mapped - round_up(size, ALIGNMENT);
  return (void *)start;
}

// The addresses stay reserved, so a late access faults too.
void release(void *address, size_t size, int device, CUstream stream) {
  (void)device;
  if (address && cuStreamSynchronize(stream) == CUDA_SUCCESS)
    MUST(cuMemUnmap((CUdeviceptr)address / PAGE * PAGE, round_up(size, PAGE)));
}
