/* CUDA with no GPU behind it: calls succeed, memory is the host's, and no kernel runs.
 * Each library is this file, plus a function that returns success for its every other name. */
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

static void *memory(size_t size) { return memset(aligned_alloc(256, (size | 255) + 1), 0, size); }

#ifdef CUDNN
#include <cudnn_version.h>
#include <cudnn_graph.h>

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) { return *handle = memory(1), 0; }
size_t cudnnGetVersion(void) { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion(void) { return CUDART_VERSION; }
const char *cudnnGetErrorString(cudnnStatus_t status) { return "stub"; }

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t *made) {
    return *made = memory(1), 0;
}

/* A convolution asks for engines. It gets one, which has no notes and needs no memory. */
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t const descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room,
                                       int64_t *count, void *values) {
    if (count)
        *count = type == CUDNN_TYPE_BACKEND_DESCRIPTOR || type == CUDNN_TYPE_INT64;
    if (type == CUDNN_TYPE_INT64 && room > 0 && values)
        *(int64_t *)values = 0;
    if (type == CUDNN_TYPE_INT32 && room > 0 && values)
        *(int32_t *)values = 0;
    return 0;
}
#endif

#ifdef RUNTIME
long stub_captures, stub_replays, stub_kernels_captured, stub_device_waits, stub_broken_captures;
void *stub_replay_stream;
static int capturing;

/* What the real runtime refuses during a capture. */
static cudaError_t unsafe(void) { return stub_broken_captures += capturing, cudaSuccess; }

cudaError_t cudaGetDeviceCount(int *count) { return *count = 1, cudaSuccess; }
cudaError_t cudaGetDevice(int *device) { return *device = 0, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaMemGetInfo(size_t *f, size_t *total) { return *f = *total = 1L << 34, cudaSuccess; }
cudaError_t cudaMalloc(void **at, size_t size) { return *at = memory(size), unsafe(); }
cudaError_t cudaMallocHost(void **at, size_t size) { return *at = memory(size), unsafe(); }
cudaError_t cudaDeviceSynchronize(void) { return stub_device_waits++, unsafe(); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return unsafe(); }
const char *cudaGetErrorString(cudaError_t error) { return "stub"; }

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *gpu, int device) {
    *gpu = (struct cudaDeviceProp){.name = "Stub", .major = 9, .warpSize = 32,
        .multiProcessorCount = 132, .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
        .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {2147483647, 65535, 65535},
        .sharedMemPerBlock = 49152, .totalGlobalMem = 1L << 34};
    return cudaSuccess;
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    return capturing = 1, cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    return *status = capturing, cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    return capturing = 0, stub_captures++, *graph = memory(1), cudaSuccess;
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t *made, cudaGraph_t graph, unsigned long long f) {
    return *made = memory(1), cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
    return stub_replays++, stub_replay_stream = stream, cudaSuccess;
}
int __cudaLaunchKernel(void) { return stub_kernels_captured += capturing, 0; }
#endif

#ifdef DRIVER
static int success(void) { return 0; }
int cuDeviceGetCount(int *count) { return *count = 1, 0; }
int cuDriverGetVersion(int *version) { return *version = CUDART_VERSION, 0; }
int cuDeviceGetName(char *name) { return strcpy(name, "Stub"), 0; }
int cuStreamCreate(void **stream) { return *stream = memory(1), 0; }
int cuMemAlloc(void **at, size_t size) { return *at = memory(size), 0; }
int cuMemHostAlloc(void **at, size_t size) { return *at = memory(size), 0; }

int cuGetProcAddress_v2(const char *name, void **function) {
    void *own = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    return *function = own ? own : (void *)success, 0;
}
#endif
