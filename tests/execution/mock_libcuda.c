/* The calls of NVIDIA's driver that raybench's probe makes.
 *
 * MOCK_CUDA holds cuInit's status, the driver's version, and for each GPU its name, capability and compute mode,
 * as in "0 12080 A100 80 0 V100 70 3". A status of -1 crashes.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int started, version, count;
static struct Gpu { char name[64]; int capability, mode; } gpus[16];

int cuInit(unsigned flags) {
    const char *text = getenv("MOCK_CUDA");
    int status, used;
    sscanf(text, "%d %d%n", &status, &version, &used);
    if (status == -1) abort();
    for (struct Gpu *gpu = gpus;; gpu++, count++) {
        text += used;
        if (sscanf(text, "%s %d %d%n", gpu->name, &gpu->capability, &gpu->mode, &used) != 3) break;
    }
    started = !status;
    return status;
}

int cuGetErrorName(int status, const char **name) {
    *name = status == 100 ? "CUDA_ERROR_NO_DEVICE" : status == 803 ? "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" : NULL;
    return !*name;
}

int cuDriverGetVersion(int *out) { *out = version; return 0; }
int cuDeviceGetCount(int *out) { *out = count; return started ? 0 : 3; }
int cuDeviceGet(int *out, int position) { *out = position; return position < count ? 0 : 101; }
int cuDeviceGetName(char *out, int size, int gpu) { strncpy(out, gpus[gpu].name, size); return 0; }
int cuDeviceTotalMem_v2(size_t *out, int gpu) { *out = (size_t)40 << 30; return 0; }

int cuDeviceGetAttribute(int *out, int attribute, int gpu) {
    switch (attribute) {
    case 20: *out = gpus[gpu].mode; return 0;
    case 75: *out = gpus[gpu].capability / 10; return 0;
    case 76: *out = gpus[gpu].capability % 10; return 0;
    default: return 1;
    }
}
