// NVIDIA's driver and cuBLAS, as far as we call them. Each function hands its name and its arguments to
// stand_in.py. So the arguments pass through C's own prototypes, which are checked against NVIDIA's headers
// wherever the compiler finds those.
#include <stddef.h>
#include <stdint.h>

#if __has_include(<cuda.h>)
#include <cuda.h>
#else
typedef int CUresult, CUdevice, CUdevice_attribute, CUpointer_attribute;
typedef void *CUcontext, *CUmodule, *CUfunction, *CUstream, *CUevent;
typedef unsigned long long CUdeviceptr;
#endif

#if __has_include(<cublas_v2.h>)
#include <cublas_v2.h>
#else
typedef int cublasStatus_t, cublasMath_t, cublasOperation_t, cudaDataType, cublasComputeType_t, cublasGemmAlgo_t;
typedef void *cublasHandle_t;
#endif

int (*answer)(const char *name, const int64_t *words, int count);

#define AT(pointer) (intptr_t)(pointer)
#define FORWARD(...)                                                    \
    {                                                                   \
        const int64_t words[] = {0, __VA_ARGS__};                       \
        return answer(__func__, words + 1, sizeof words / sizeof *words - 1); \
    }

CUresult cuInit(unsigned flags) FORWARD(flags)
CUresult cuGetErrorString(CUresult status, const char **text) FORWARD(status, AT(text))

CUresult cuDeviceGetCount(int *count) FORWARD(AT(count))
CUresult cuDeviceGet(CUdevice *device, int number) FORWARD(AT(device), number)
CUresult cuDeviceGetName(char *name, int room, CUdevice device) FORWARD(AT(name), room, device)
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device)
    FORWARD(AT(value), which, device)
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) FORWARD(AT(context), device)

CUresult cuCtxGetCurrent(CUcontext *context) FORWARD(AT(context))
CUresult cuCtxSetCurrent(CUcontext context) FORWARD(AT(context))
CUresult cuCtxSynchronize(void) FORWARD()

CUresult cuModuleLoadData(CUmodule *module, const void *image) FORWARD(AT(module), AT(image))
CUresult cuModuleGetFunction(CUfunction *kernel, CUmodule module, const char *name)
    FORWARD(AT(kernel), AT(module), AT(name))
CUresult cuLaunchKernel(CUfunction kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared, CUstream stream, void **arguments,
                        void **extra)
    FORWARD(AT(kernel), grid_x, grid_y, grid_z, block_x, block_y, block_z, shared, AT(stream), AT(arguments),
            AT(extra))

CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t size) FORWARD(to, AT(from), size)
CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t size, CUstream stream)
    FORWARD(to, AT(from), size, AT(stream))
CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t size) FORWARD(AT(to), from, size)
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr address)
    FORWARD(AT(value), which, address)

CUresult cuEventCreate(CUevent *event, unsigned flags) FORWARD(AT(event), flags)
CUresult cuEventRecord(CUevent event, CUstream stream) FORWARD(AT(event), AT(stream))
CUresult cuEventDestroy_v2(CUevent event) FORWARD(AT(event))
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) FORWARD(AT(stream), AT(event), flags)

cublasStatus_t cublasCreate_v2(cublasHandle_t *handle) FORWARD(AT(handle))
cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) FORWARD(AT(handle))
cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) FORWARD(AT(handle), mode)
cublasStatus_t cublasGemmStridedBatchedEx(
    cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k, const void *alpha,
    const void *a, cudaDataType a_type, int a_pitch, long long a_step,
    const void *b, cudaDataType b_type, int b_pitch, long long b_step, const void *beta,
    void *c, cudaDataType c_type, int c_pitch, long long c_step,
    int count, cublasComputeType_t arithmetic, cublasGemmAlgo_t algorithm)
    FORWARD(AT(handle), op_a, op_b, m, n, k, AT(alpha), AT(a), a_type, a_pitch, a_step, AT(b), b_type, b_pitch,
            b_step, AT(beta), AT(c), c_type, c_pitch, c_step, count, arithmetic, algorithm)
