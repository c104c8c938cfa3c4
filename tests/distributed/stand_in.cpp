// Enough of CUDA and NCCL for torch's own process groups to run where there are no GPUs.
// There seem to be four. No kernel runs and nothing is sent.
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include <unistd.h>

struct UniqueId { char bytes[128]; };
struct Comm { int size, rank; };

static thread_local int device = 0;
static char handle[8];

static int give(void** out) { return *out = handle, 0; }
static int allocate(void** out, size_t bytes) { return posix_memalign(out, 512, bytes + 1); }
static int nothing() { return 0; }

#define DO_NOTHING(name) int name() { return 0; }

extern "C" {
// For the test to set and read: what NCCL's calls return, and whether an abort hangs.
volatile int result = 0, abort_hangs = 0, is_aborting = 0;

int cudaGetDeviceCount(int* count) { return *count = 4, 0; }
int cudaGetDevice(int* index) { return *index = device, 0; }
int cudaSetDevice(int index) { return device = index, 0; }
int cudaDriverGetVersion(int* version) { return *version = 13020, 0; }
int cudaDeviceGetStreamPriorityRange(int* low, int* high) { return *low = 0, *high = -1, 0; }
int cudaStreamIsCapturing(void*, int* status) { return *status = 0, 0; }
int cudaStreamGetCaptureInfo(void*, int* status) { return *status = 0, 0; }
int cudaStreamCreateWithPriority(void** stream) { return give(stream); }
int cudaEventCreateWithFlags(void** event) { return give(event); }
int cudaMalloc(void** out, size_t bytes) { return allocate(out, bytes); }
int cuDevicePrimaryCtxGetState(int, unsigned*, int* active) { return *active = 1, 0; }
int cudaGetDriverEntryPointByVersion(const char* name, void** out, unsigned, long, int* status) {
  bool is_known = !strcmp(name, "cuDevicePrimaryCtxGetState");
  *out = is_known ? (void*)cuDevicePrimaryCtxGetState : (void*)nothing;
  return *status = 0, 0;
}
DO_NOTHING(cudaDeviceSynchronize) DO_NOTHING(cudaEventDestroy) DO_NOTHING(cudaEventQuery)
DO_NOTHING(cudaEventRecord) DO_NOTHING(cudaEventRecordWithFlags) DO_NOTHING(cudaFree)
DO_NOTHING(cudaGetDeviceProperties) DO_NOTHING(cudaGetLastError) DO_NOTHING(cudaPeekAtLastError)
DO_NOTHING(cudaStreamSynchronize) DO_NOTHING(cudaStreamWaitEvent)
DO_NOTHING(cudaThreadExchangeStreamCaptureMode) DO_NOTHING(cudaDeviceGetAttribute)

int ncclCommInitRank(Comm** comm, int size, UniqueId, int rank) {
  dprintf(1, "NCCL connects on GPU %d\n", device);
  *comm = new Comm{size, rank};
  return result;
}
int ncclCommInitRankConfig(Comm** comm, int size, UniqueId id, int rank, void*) {
  return ncclCommInitRank(comm, size, id, rank);
}
int ncclCommAbort(Comm*) {
  dprintf(1, "NCCL aborts on GPU %d\n", device);
  for (is_aborting = 1; abort_hangs;) usleep(1000);
  return 0;
}
int ncclCommGetAsyncError(Comm*, int* error) { return *error = result, 0; }
int ncclCommCount(Comm* comm, int* size) { return *size = comm->size, 0; }
int ncclCommUserRank(Comm* comm, int* rank) { return *rank = comm->rank, 0; }
int ncclAllReduce() { return result; }
int ncclAllReduceConfig() { return result; }
int ncclBcast() { return result; }
int ncclBroadcast() { return result; }
int ncclBroadcastConfig() { return result; }
const char* ncclGetLastError() { return "socketProgress: Connection closed by remote peer"; }
DO_NOTHING(ncclGetUniqueId) DO_NOTHING(ncclGroupStart) DO_NOTHING(ncclGroupEnd)
DO_NOTHING(ncclCommRegister) DO_NOTHING(ncclCommDeregister)
DO_NOTHING(ncclCommFinalize) DO_NOTHING(ncclCommDestroy)
}
