// Chooses an NVIDIA GPU and reads its facts. This makes no context, so it takes no GPU memory.
#include <stdio.h>

#include "../discovery/device.h"
#include "../error.h"
#include "cuda_api.h"

const char DEVICE_KIND[] = "cuda";

// The driver reports CUDA 12.2 as 12020.
enum { VERSION_MAJOR = 1000, VERSION_MINOR = 10 };

// Half-precision arithmetic came with compute capability 5.3.
enum { FLOAT16_MAJOR = 5, FLOAT16_MINOR = 3 };

#define READ_ATTRIBUTE(name, value) \
  CUDA_CALL(cuDeviceGetAttribute, &value, CU_DEVICE_ATTRIBUTE_##name, cuda.device)

static bool read_identity(Facts* facts) {
  int version = 0;
  int major = 0;
  int minor = 0;
  bool read = CUDA_CALL(cuDeviceGetName, facts->name, FACT_BYTES, cuda.device) &&
              CUDA_CALL(cuDriverGetVersion, &version) &&
              READ_ATTRIBUTE(COMPUTE_CAPABILITY_MAJOR, major) &&
              READ_ATTRIBUTE(COMPUTE_CAPABILITY_MINOR, minor);
  snprintf(facts->vendor, FACT_BYTES, "NVIDIA");
  snprintf(facts->driver, FACT_BYTES, "%d.%d", version / VERSION_MAJOR,
           version % VERSION_MAJOR / VERSION_MINOR);
  snprintf(facts->compute_capability, FACT_BYTES, "%d.%d", major, minor);
  facts->float16 = major > FLOAT16_MAJOR || (major == FLOAT16_MAJOR && minor >= FLOAT16_MINOR);
  facts->float64 = true;
  return read;
}

static bool read_limits(Facts* facts) {
  size_t memory = 0;
  int threads = 0;
  int shared = 0;
  int shared_on_request = 0;
  int units = 0;
  int warp = 0;
  bool read = CUDA_CALL(cuDeviceTotalMem_v2, &memory, cuda.device) &&
              READ_ATTRIBUTE(MAX_THREADS_PER_BLOCK, threads) &&
              READ_ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK, shared) &&
              READ_ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, shared_on_request) &&
              READ_ATTRIBUTE(MULTIPROCESSOR_COUNT, units) &&
              READ_ATTRIBUTE(WARP_SIZE, warp);
  facts->memory_bytes = memory;
  facts->max_allocation_bytes = memory;
  facts->max_threads_per_block = (uint64_t)threads;
  // Before Volta there is no more to be had on request, and the driver may report none.
  facts->max_shared_memory_bytes = (uint64_t)(shared_on_request > shared ? shared_on_request : shared);
  facts->compute_units = (uint64_t)units;
  facts->warp_size = (uint64_t)warp;
  return read;
}

bool device_find(const Settings* settings, Facts* facts) {
  if (!cuda_load(settings->library != NULL ? settings->library : "libcuda.so.1")) {
    return fail(
        "no NVIDIA driver (%s). Install it (JetPack on a Jetson; in a container, pass --gpus); the CUDA "
        "toolkit is not needed.",
        last_error());
  }
  int count = 0;
  if (!CUDA_CALL(cuInit, 0) || !CUDA_CALL(cuDeviceGetCount, &count) || count == 0) {
    return fail(
        "no NVIDIA GPU (%s). Check that nvidia-smi works for this login; on a Jetson, add the login to "
        "the groups video and render.",
        cuda.last_status == CUDA_SUCCESS ? "the driver lists none" : last_error());
  }
  if (settings->index >= (unsigned)count) {
    return fail("no NVIDIA GPU with index %u (found %d). Set index to at most %d.", settings->index, count,
                count - 1);
  }
  if (!CUDA_CALL(cuDeviceGet, &cuda.device, (int)settings->index)) {
    return false;
  }
  return read_identity(facts) && read_limits(facts);
}
