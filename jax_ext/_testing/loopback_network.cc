// A network for GIN's proxy back end on a machine that has none: an RMA plugin of NCCL's interface
// 14, over Unix sockets. It shows results and traffic, and no times. hosts.py builds it.
//
// It is as unhelpful as GIN's contract allows. With delays, a put reads its source late and
// overtakes others, its bytes arrive in two parts, and only a strong signal waits for earlier puts.
// A write outside registered memory ends the process. It has no gets.
#include <dlfcn.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kFrameBytes = 1 << 20;
constexpr int kInvalidValue = 1;  // As a CUresult.
// As in NCCL's headers.
constexpr int kSuccess = 0, kSystemError = 2, kHostMemory = 1, kDeviceMemory = 2, kIncrement = 1;

std::atomic<uint64_t> sent_bytes, sent_messages, most_delay_us;

template <typename... Arguments>
int Driver(const char* name, Arguments... arguments) {
  static void* library = dlopen("libcuda.so.1", RTLD_NOW);
  return reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))(arguments...);
}

// One thread's way to device memory, beside kernels that are running.
class Bounce {
 public:
  Bounce() {
    Driver("cuCtxGetCurrent", &context_);
    Driver("cuStreamCreate", &stream_, 1u);
    Driver("cuMemAllocHost_v2", &data, kFrameBytes);
  }

  void Copy(void* to, const void* from, size_t bytes, bool is_on_host) const {
    if (is_on_host) return void(std::memcpy(to, from, bytes));
    Driver("cuCtxSetCurrent", context_);
    // Other errors follow a kernel's fault, and the process's own message then says why.
    if (Driver("cuMemcpyAsync", to, from, bytes, stream_) == kInvalidValue) {
      std::fprintf(stderr, "loopback network: cannot copy %zu bytes from %p to %p\n", bytes, from,
                   to);
    }
    Driver("cuStreamSynchronize", stream_);
  }

  char* data;

 private:
  void *context_, *stream_;
};

struct Region {
  char* At(uint64_t offset, uint64_t bytes) const {
    if (offset + bytes <= size) return base + offset;
    std::fputs("loopback network: a put lies outside registered memory\n", stderr);
    _exit(70);
  }

  char* base;
  std::atomic<size_t> size;  // 0 once it is deregistered.
  bool is_on_host;
  uint64_t number;  // Ranks register in one order, so this names it everywhere.
};

struct Frame {
  uint64_t region, offset, bytes, addend;  // A signal has no bytes.
};

struct Put {
  uint32_t rank;
  const Region *from, *to;
  uint64_t from_offset, to_offset, bytes;
  Frame signal;  // None if it adds 0.
  std::atomic<bool> is_done;
};

struct Address {
  sockaddr_un name;
  socklen_t length;
};

// It lasts as long as the process, like its threads.
class Group {
 public:
  Group(Address** addresses, int ranks, int listener) {
    for (int rank = 0; rank < ranks; ++rank) {
      outgoing_.push_back(socket(AF_UNIX, SOCK_STREAM, 0));
      connect(outgoing_.back(), reinterpret_cast<sockaddr*>(&addresses[rank]->name),
              addresses[rank]->length);
    }
    for (int rank = 0; rank < ranks; ++rank) {
      incoming_.push_back({accept(listener, nullptr, nullptr), POLLIN, 0});
    }
    std::thread(&Group::Send, this).detach();
    std::thread(&Group::Receive, this).detach();
  }

  Region* Register(char* base, size_t size, int kind) {
    std::lock_guard lock(mutex_);
    changed_.notify_all();
    return &regions_.emplace_back(base, size, kind == kHostMemory, regions_.size());
  }

  void Post(Put* put, std::pair<void*, int> context, bool is_strong) {
    sent_bytes += put->bytes, ++sent_messages;
    std::lock_guard lock(mutex_);
    // Most are prompt, so that a late one is overtaken by many.
    const uint64_t delay = random_() % 4 ? 0 : random_() % (most_delay_us + 1);
    auto due = Clock::now() + std::chrono::microseconds(delay);
    Clock::time_point& latest = latest_[{context, put->rank}];
    latest = std::max(latest, due);
    queue_.emplace(is_strong ? latest : due, put);
    changed_.notify_all();
  }

 private:
  Put* NextDue() {
    std::unique_lock lock(mutex_);
    while (queue_.empty() || queue_.begin()->first > Clock::now()) {
      queue_.empty() ? changed_.wait(lock) : void(changed_.wait_until(lock, queue_.begin()->first));
    }
    return queue_.extract(queue_.begin()).mapped();
  }

  void Send() {
    for (Put* put; (put = NextDue());) {
      auto tell = [&](Frame frame) {
        send(outgoing_[put->rank], &frame, sizeof frame, MSG_NOSIGNAL);
        if (frame.bytes) send(outgoing_[put->rank], out_.data, frame.bytes, MSG_NOSIGNAL);
      };
      // So that its first bytes say nothing of the rest.
      const size_t first = most_delay_us ? 64 : kFrameBytes;
      for (size_t at = 0, bytes; at < put->bytes; at += bytes) {
        bytes = std::min(at ? kFrameBytes : first, put->bytes - at);
        out_.Copy(out_.data, put->from->At(put->from_offset + at, bytes), bytes,
                  put->from->is_on_host);
        tell({put->to->number, put->to_offset + at, bytes, 0});
      }
      if (put->signal.addend) tell(put->signal);
      put->is_done = true;
    }
  }

  void Receive() {
    while (poll(incoming_.data(), incoming_.size(), -1) >= 0 || errno == EINTR) {
      for (pollfd& peer : incoming_) {
        if (peer.revents && !Apply(peer.fd)) peer.fd = -1;
        peer.revents = 0;
      }
    }
  }

  // False once the peer is gone.
  bool Apply(int peer) {
    Frame frame;
    if (recv(peer, &frame, sizeof frame, MSG_WAITALL) != sizeof frame) return false;
    if (frame.bytes && recv(peer, in_.data, frame.bytes, MSG_WAITALL) != ssize_t(frame.bytes)) {
      return false;
    }
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return frame.region < regions_.size(); });
    const Region& region = regions_[frame.region];
    lock.unlock();
    const size_t bytes = frame.bytes ? frame.bytes : sizeof frame.addend;
    char* place = region.At(frame.offset, bytes);
    if (!frame.bytes) {  // Only this thread writes signals.
      in_.Copy(in_.data, place, bytes, region.is_on_host);
      *reinterpret_cast<uint64_t*>(in_.data) += frame.addend;
    }
    in_.Copy(place, in_.data, bytes, region.is_on_host);
    return true;
  }

  std::vector<int> outgoing_;
  std::vector<pollfd> incoming_;
  Bounce out_, in_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Region> regions_;
  std::multimap<Clock::time_point, Put*> queue_;  // Equal times keep their order.
  std::map<std::pair<std::pair<void*, int>, uint32_t>, Clock::time_point> latest_;
  std::minstd_rand random_{unsigned(getpid())};
};

// ncclNetProperties_v12_t.
struct Properties {
  const char *name = "loopback", *pci_path = nullptr;
  uint64_t guid = 1;
  int memory_kinds = kHostMemory | kDeviceMemory, registers_globally = 0, needs_flush = 0;
  int megabits = 10'000, port = 0;
  float latency = 0;
  int most_groups = 65'536, most_receives = 8, device_type = 2, device_version = 0;
  int fused_count = 1, fused[8] = {};
  size_t most_bytes = 1 << 30, most_collective_bytes = 1 << 30;
  int most_requests = 1;
  int16_t rail = -1, plane = -1;
};

template <typename T>
int Give(T* out, std::type_identity_t<T> value) {
  *out = value;
  return kSuccess;
}

int Start(void** context) { return Give(context, &sent_bytes); }
int CountDevices(int* count) { return Give(count, 1); }
int Describe(int, Properties* properties) { return Give(properties, {}); }
int Nothing() { return kSuccess; }

int Listen(void*, int, Address* address, intptr_t* listener) {
  *listener = socket(AF_UNIX, SOCK_STREAM, 0);
  *address = {{AF_UNIX, {}}, sizeof(sockaddr_un)};
  auto* name = reinterpret_cast<sockaddr*>(&address->name);
  // Without a path, the kernel picks a free name.
  const bool has_failed = bind(*listener, name, sizeof(sa_family_t)) ||
                          listen(*listener, SOMAXCONN) ||
                          getsockname(*listener, name, &address->length);
  return has_failed ? kSystemError : kSuccess;
}
int StopListening(intptr_t listener) { return close(listener) ? kSystemError : kSuccess; }

int Connect(void*, Address** addresses, int ranks, int, intptr_t listener, Group** group) {
  return Give(group, new Group(addresses, ranks, listener));
}
int NewContexts(Group* group, void*, Group*** contexts) {
  return Give(contexts, new Group*(group));
}
int DeleteContexts(Group** contexts) { return delete contexts, kSuccess; }

int Register(Group* group, char* base, size_t size, int kind, uint64_t, Region** region) {
  return Give(region, group->Register(base, size, kind));
}
int Deregister(Group*, Region* region) { return region->size = 0, kSuccess; }

int PutAndSignal(Group** contexts, int context, uint64_t from_offset, Region* from, size_t bytes,
                 uint64_t to_offset, Region* to, uint32_t rank, uint64_t signal_offset,
                 Region* signal, uint64_t value, uint32_t operation, bool is_strong,
                 Put** request) {
  const Frame frame{signal ? signal->number : 0, signal_offset, 0,
                    operation == kIncrement ? 1 : value};
  *request = new Put{rank, from, to, from_offset, to_offset, bytes, frame, false};
  (*contexts)->Post(*request, {contexts, context}, is_strong);
  return kSuccess;
}

int PutAlone(Group** contexts, int context, uint64_t from_offset, Region* from, size_t bytes,
             uint64_t to_offset, Region* to, uint32_t rank, Put** request) {
  return PutAndSignal(contexts, context, from_offset, from, bytes, to_offset, to, rank, 0, nullptr,
                      0, 0, false, request);
}

int Flush(void*, int, void*, uint32_t, Put** request) { return Give(request, nullptr); }

int Test(Group*, Put* request, int* is_done) {
  if ((*is_done = !request || request->is_done)) delete request;
  return kSuccess;
}

int QueryError(void*, bool* has_failed) { return Give(has_failed, false); }

// NCCL's proxy spins, and the ranks of many hosts share this one's processors.
int Progress() { return usleep(20), kSuccess; }

template <typename Function>
const void* Entry(Function* function) {
  return reinterpret_cast<const void*>(function);
}

}  // namespace

extern "C" {

// In the order of ncclRma_v14_t.
const void* ncclRmaPlugin_v14[] = {"loopback",
                                   Entry(Start),
                                   Entry(CountDevices),
                                   Entry(Describe),
                                   Entry(Listen),
                                   Entry(Connect),
                                   Entry(NewContexts),
                                   Entry(Register),
                                   nullptr,
                                   Entry(Deregister),
                                   Entry(DeleteContexts),
                                   Entry(Nothing),
                                   Entry(StopListening),
                                   Entry(PutAlone),
                                   Entry(PutAndSignal),
                                   nullptr,
                                   Entry(Flush),
                                   Entry(Test),
                                   Entry(Progress),
                                   Entry(QueryError),
                                   Entry(Nothing)};

uint64_t loopback_sent_bytes() { return sent_bytes; }
uint64_t loopback_sent_messages() { return sent_messages; }
void loopback_set_most_delay(uint64_t microseconds) { most_delay_us = microseconds; }
}
