// Preloaded in place of NCCL and the CUDA runtime. The unique id names a Unix socket in $STAND_IN_SOCKETS, to which
// each worker connects. Collectives are only queued, and move on when the stream is asked about, as on a GPU.
#include <cuda_runtime_api.h>
#include <nccl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <string>

namespace {

enum Kind : int64_t { kSum, kBroadcast };

struct Operation {
  std::array<int64_t, 3> header;  // its kind, type and count
  std::string_view data;
  std::map<int, size_t> sent;  // by socket
};

std::map<const char*, size_t> device_memory;
std::deque<Operation> queue;
std::map<int64_t, int> workers;  // rank to socket
int listener = -1;
int world_size = 0;
ncclResult_t failure = ncclSuccess;

bool is_on_device(const char* data, size_t bytes) {
  auto block = device_memory.upper_bound(data);
  return block != device_memory.begin() && (--block, data + bytes <= block->first + block->second);
}

ncclResult_t progress_of_joining() {
  for (int worker = 0; failure == ncclSuccess && (worker = accept(listener, nullptr, nullptr)) >= 0;) {
    std::array<int64_t, 2> said{};
    recv(worker, said.data(), sizeof said, MSG_WAITALL);
    const auto [rank, size] = said;
    if (size != world_size || rank < 1 || rank >= size || !workers.emplace(rank, worker).second)
      failure = ncclInvalidUsage;
  }
  return failure != ncclSuccess || std::ssize(workers) + 1 == world_size ? failure : ncclInProgress;
}

ncclResult_t enqueue(Kind kind, const void* data, size_t count, ncclDataType_t type) {
  const std::map<int, size_t> sizes{{ncclBfloat16, 2}, {ncclFloat16, 2}, {ncclFloat32, 4}, {ncclFloat8e4m3, 1}};
  const Operation operation{{kind, type, static_cast<int64_t>(count)},
                            {static_cast<const char*>(data), count * sizes.at(type)}};
  if (progress_of_joining() != ncclSuccess) return ncclInvalidUsage;
  if (!is_on_device(operation.data.data(), operation.data.size())) return ncclInvalidArgument;
  queue.push_back(operation);
  return ncclInProgress;
}

// Whether the worker has it all, which it says with one byte.
bool advance(Operation& operation, int worker) {
  const std::string_view header(reinterpret_cast<const char*>(&operation.header), sizeof operation.header);
  const size_t all = header.size() + operation.data.size();
  size_t& sent = operation.sent[worker];
  if (sent > all) return true;
  const std::string_view rest =
      sent < header.size() ? header.substr(sent) : operation.data.substr(sent - header.size());
  char mark = 0;
  const ssize_t moved = sent < all ? send(worker, rest.data(), rest.size(), MSG_DONTWAIT | MSG_NOSIGNAL)
                                   : recv(worker, &mark, 1, MSG_DONTWAIT);
  if (moved > 0) sent += moved;
  if (moved == 0 || (moved < 0 && errno != EAGAIN)) failure = ncclRemoteError;
  return sent > all;
}

}  // namespace

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static int made = 0;
  const std::string path =
      std::string(getenv("STAND_IN_SOCKETS")) + "/" + std::to_string(getpid()) + "-" + std::to_string(++made);
  sockaddr_un address{.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof address.sun_path - 1);
  std::memset(id->internal, 0xfb, sizeof id->internal);  // standard and URL-safe base64 differ in these
  std::memcpy(id->internal, address.sun_path, path.size() + 1);
  listener = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
  const bool listens = bind(listener, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0;
  return listens && listen(listener, SOMAXCONN) == 0 ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId, int rank, ncclConfig_t* config) {
  *comm = reinterpret_cast<ncclComm_t>(&workers);
  world_size = nranks;
  return rank == 0 && config->blocking == 0 ? ncclInProgress : ncclInvalidUsage;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* asyncError) {
  *asyncError = progress_of_joining();
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t) {
  for (const auto& [rank, worker] : workers) close(worker);
  close(listener);
  workers.clear();
  queue.clear();
  return failure = ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* sendbuff, void*, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                           ncclComm_t, cudaStream_t) {
  return op == ncclSum ? enqueue(kSum, sendbuff, count, datatype) : ncclInvalidUsage;
}

ncclResult_t ncclBroadcast(const void* sendbuff, void*, size_t count, ncclDataType_t datatype, int root, ncclComm_t,
                           cudaStream_t) {
  return root == 0 ? enqueue(kBroadcast, sendbuff, count, datatype) : ncclInvalidUsage;
}

cudaError_t cudaStreamQuery(cudaStream_t) {
  for (; !queue.empty(); queue.pop_front()) {
    bool has_ended = true;
    for (const auto& [rank, worker] : workers) has_ended &= advance(queue.front(), worker);
    if (!has_ended) return cudaErrorNotReady;
  }
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** devPtr, size_t size) {
  device_memory[static_cast<char*>(*devPtr = std::malloc(size))] = size;
  return cudaSuccess;
}

cudaError_t cudaFree(void* devPtr) {
  device_memory.erase(static_cast<char*>(devPtr));
  std::free(devPtr);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind, cudaStream_t) {
  if (!is_on_device(static_cast<char*>(dst), count)) return cudaErrorInvalidValue;
  std::memcpy(dst, src, count);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int*) { return cudaSuccess; }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t*, unsigned) { return cudaSuccess; }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
