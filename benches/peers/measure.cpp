// Measures one contender on the scripts that workloads.py writes to standard input, and prints the
// figures as JSON.
//
//   measure LIBRARY PREFIX MODE WARM_PASSES CAP
//
// LIBRARY has PREFIX_malloc and PREFIX_free, with the signatures of include/cuslab.h. MODE is
// "passes" for one script, or "threads". A CAP above 0 leaves that many times the peak live bytes.
#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <latch>
#include <map>
#include <string>
#include <thread>
#include <vector>

namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Nanos = std::chrono::duration<double, std::nano>;

constexpr int FAILED = 1, OUT_OF_MEMORY = 3;

// Skips the destructors, since other threads may still be inside the contender.
[[noreturn]] void quit(int status, const std::string& message = "") {
  std::fputs(message.c_str(), stderr);
  std::fflush(nullptr);
  std::_Exit(status);
}

void check(CUresult result, const std::string& call) {
  if (result != CUDA_SUCCESS) quit(FAILED, call + " gave CUresult " + std::to_string(result));
}

size_t device_free_bytes() {
  size_t free = 0, total = 0;
  check(cuMemGetInfo(&free, &total), "cuMemGetInfo");
  return free;
}

double quantile(std::vector<double> values, double share) {
  std::sort(values.begin(), values.end());
  return values[std::min(size_t(share * values.size()), values.size() - 1)];
}

struct Contender {
  void* (*allocate)(size_t, int, CUstream);
  void (*release)(void*, size_t, int, CUstream);
  const char* (*last_error)();  // optional

  Contender(const char* path, const std::string& prefix) {
    void* library = dlopen(path, RTLD_NOW);
    if (!library) quit(FAILED, dlerror());
    auto find = [&](const char* name) { return dlsym(library, (prefix + name).c_str()); };
    allocate = reinterpret_cast<decltype(allocate)>(find("_malloc"));
    release = reinterpret_cast<decltype(release)>(find("_free"));
    last_error = reinterpret_cast<decltype(last_error)>(find("_last_error"));
    if (!allocate || !release) quit(FAILED, "there is no " + prefix + "_malloc or _free");
  }

  [[noreturn]] void refused() const {
    const std::string why = last_error ? last_error() : "out of memory";
    quit(why.starts_with("out of memory") ? OUT_OF_MEMORY : FAILED, why);
  }
};

struct Request {
  size_t size;
  CUstream stream;
  uint32_t slot;
  bool is_free;
};

struct Script {
  std::vector<Request> requests;
  std::vector<void*> blocks;
  size_t live = 0, peak_live = 0;

  // Runs all requests, calling `served` after each. Returns the time of an allocation and its free.
  double pass(const Contender& contender, auto served) {
    const auto start = Clock::now();
    for (const Request& request : requests) {
      void*& block = blocks[request.slot];
      if (request.is_free) {
        contender.release(block, request.size, 0, request.stream);
      } else if (!(block = contender.allocate(request.size, 0, request.stream))) {
        contender.refused();
      }
      served(request);
    }
    return Nanos(Clock::now() - start).count() / pairs();
  }

  double pass(const Contender& contender) {
    return pass(contender, [](const Request&) {});
  }

  size_t pairs() const { return requests.size() / 2; }
};

std::vector<Script> read_scripts() {
  std::ios::sync_with_stdio(false);
  std::vector<Script> scripts;
  std::map<int, CUstream> streams{{0, nullptr}};
  for (std::string word; std::cin >> word;) {
    if (word == "thread") {
      scripts.emplace_back();
      continue;
    }
    uint32_t slot;
    size_t size;
    int stream;
    if (scripts.empty() || !(std::cin >> slot >> size >> stream)) quit(FAILED, "bad script");
    if (!streams.contains(stream)) {
      check(cuStreamCreate(&streams[stream], CU_STREAM_NON_BLOCKING), "cuStreamCreate");
    }
    Script& script = scripts.back();
    script.requests.push_back({size, streams[stream], slot, word == "free"});
    if (slot >= script.blocks.size()) script.blocks.resize(slot + 1);
    script.live = word == "free" ? script.live - size : script.live + size;
    script.peak_live = std::max(script.peak_live, script.live);
  }
  if (scripts.empty()) quit(FAILED, "no script");
  return scripts;
}

// Takes all device memory but `bytes`, for good.
void leave_only(size_t bytes) {
  const size_t free = device_free_bytes();
  CUdeviceptr rest;
  if (free > bytes) check(cuMemAlloc(&rest, free - bytes), "cuMemAlloc for the cap");
}

void measure_passes(const Contender& contender, Script& script, int warm_passes, size_t free) {
  // Only a slow allocation can have taken memory. The readings' own time is left out.
  size_t least_free = free;
  Nanos first_pass{};
  auto mark = Clock::now();
  script.pass(contender, [&](const Request& request) {
    if (request.is_free) return;
    const auto now = Clock::now();
    const bool slow = now - mark > 10us;
    first_pass += now - mark;
    if (slow) least_free = std::min(least_free, device_free_bytes());
    mark = slow ? Clock::now() : now;
  });
  first_pass += Clock::now() - mark;

  std::vector<double> warm(warm_passes);
  for (double& time : warm) time = script.pass(contender);
  const double held = free - std::min(least_free, device_free_bytes());
  std::printf(R"({"warm_ns": %f, "first_ms": %f, "held_over_live": %f)", quantile(warm, 0.5),
              first_pass.count() / 1e6, held / script.peak_live);

  // A contender that is too slow for several warm passes is spared this one too.
  if (warm_passes > 1) {
    std::vector<double> calls(script.requests.size());
    auto call = calls.begin();
    mark = Clock::now();
    script.pass(contender, [&](const Request&) {
      const auto now = Clock::now();
      *call++ = Nanos(now - mark).count();
      mark = now;
    });
    std::printf(R"(, "tail_ns": %f, "worst_ns": %f)", quantile(calls, 0.999), quantile(calls, 1));
  }
  std::puts("}");
}

// After a pass to warm up, the threads start together and repeat their scripts for 300 ms.
void measure_threads(const Contender& contender, std::vector<Script>& scripts, CUcontext context) {
  std::vector<double> means(scripts.size());
  std::latch warm(scripts.size());
  std::vector<std::thread> threads;
  for (size_t index = 0; index < scripts.size(); index++) {
    threads.emplace_back([&, index] {
      check(cuCtxSetCurrent(context), "cuCtxSetCurrent");
      Script script = scripts[index];  // A copy, so that no two threads write to one cache line.
      script.pass(contender);
      warm.arrive_and_wait();
      double sum = 0, count = 0;
      for (const auto end = Clock::now() + 300ms; count == 0 || Clock::now() < end; count++) {
        sum += script.pass(contender);
      }
      means[index] = sum / count;
    });
  }
  for (std::thread& thread : threads) thread.join();
  std::printf("{\"warm_ns\": %f}\n", quantile(means, 0.5));
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 6) quit(FAILED, "usage: measure LIBRARY PREFIX MODE WARM_PASSES CAP\n");
  CUcontext context;
  check(cuInit(0), "cuInit");
  check(cuDevicePrimaryCtxRetain(&context, 0), "cuDevicePrimaryCtxRetain");
  check(cuCtxSetCurrent(context), "cuCtxSetCurrent");

  std::vector<Script> scripts = read_scripts();
  size_t peak_live = 0;
  for (const Script& script : scripts) peak_live += script.peak_live;
  if (const double cap = std::stod(arguments[5]); cap > 0) leave_only(cap * peak_live);

  const size_t free = device_free_bytes();
  const Contender contender(arguments[1], arguments[2]);
  if (std::string(arguments[3]) == "threads") {
    measure_threads(contender, scripts, context);
  } else {
    measure_passes(contender, scripts[0], std::stoi(arguments[4]), free);
  }
  quit(0);
}
