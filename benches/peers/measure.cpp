// Measures one contender on the scripts that workloads.py writes to standard input, and prints the
// figures as JSON.
//
//   measure LIBRARY PREFIX MODE WARM_PASSES CAP [KERNELS]
//
// LIBRARY has PREFIX_malloc and PREFIX_free, with the signatures of include/cuslab.h. MODE is
// "passes" for one script, "busy" for one script with the compiled KERNELS, or "threads". A CAP
// above 0 leaves that many times the peak live bytes.
#include <iostream>
#include <latch>
#include <map>
#include <optional>
#include <thread>

#include "kernels.h"

namespace {

// Only an allocation that is slower than this can have taken memory from the device.
constexpr auto SLOW = 10us;
// A busy pass writes at most this much of a block.
constexpr size_t MOST_WRITTEN = 64 * MIB;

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
    const auto release = contender.release_async ? contender.release_async : contender.release;
    const auto start = Clock::now();
    for (const Request& request : requests) {
      void*& block = blocks[request.slot];
      if (request.is_free) {
        release(block, request.size, 0, request.stream);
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
    if (!streams.contains(stream)) streams[stream] = new_stream();
    Script& script = scripts.back();
    script.requests.push_back({size, streams[stream], slot, word == "free"});
    if (slot >= script.blocks.size()) script.blocks.resize(slot + 1);
    script.live = word == "free" ? script.live - size : script.live + size;
    script.peak_live = std::max(script.peak_live, script.live);
  }
  if (scripts.empty()) quit(FAILED, "no script");
  return scripts;
}

void measure_passes(const Contender& contender, Script& script, int warm_passes, Held& held) {
  // The readings' own time is left out.
  Nanos first_pass{};
  auto mark = Clock::now();
  script.pass(contender, [&](const Request& request) {
    if (request.is_free) return;
    const auto now = Clock::now();
    const bool slow = now - mark > SLOW;
    first_pass += now - mark;
    if (slow) held.read();
    mark = slow ? Clock::now() : now;
  });
  first_pass += Clock::now() - mark;

  std::vector<double> warm(warm_passes);
  for (double& time : warm) time = script.pass(contender);
  const double held_mib = held.peak_mib();
  std::printf(R"({"warm_ns": %f, "first_ms": %f, "held_mib": %f, "held_over_live": %f)",
              quantile(warm, 0.5), first_pass.count() / 1e6, held_mib,
              held_mib * MIB / script.peak_live);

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

// A kernel follows each allocation, and the host waits for the device only at the end of a pass.
void measure_busy(const Contender& contender, Script& script, int warm_passes, Held& held,
                  const Kernels& kernels) {
  auto write = [&](const Request& request) {
    if (request.is_free) return;
    const size_t bytes = std::min(request.size, MOST_WRITTEN);
    kernels.fill(script.blocks[request.slot], bytes, request.slot, request.stream);
  };

  auto mark = Clock::now();
  script.pass(contender, [&](const Request& request) {
    if (!request.is_free && Clock::now() - mark > SLOW) held.read();
    write(request);
    mark = Clock::now();
  });
  wait_until_idle();

  Nanos warm{};
  for (int pass = 0; pass < warm_passes; pass++) {
    held.read();
    const auto start = Clock::now();
    script.pass(contender, write);
    wait_until_idle();
    warm += Clock::now() - start;
  }
  const double held_mib = held.peak_mib();
  std::printf("{\"warm_ms\": %f, \"held_mib\": %f, \"held_over_live\": %f}\n",
              warm / 1ms / warm_passes, held_mib, held_mib * MIB / script.peak_live);
}

// After a pass to warm up, the threads start together and repeat their scripts for 300 ms.
void measure_threads(const Contender& contender, std::vector<Script>& scripts, Held& held) {
  std::vector<double> means(scripts.size());
  std::latch warm(scripts.size());
  std::vector<std::thread> threads;
  for (size_t index = 0; index < scripts.size(); index++) {
    threads.emplace_back([&, index] {
      enter_context();
      Script script = scripts[index];  // A copy, so that no two threads write to one cache line.
      // A contender that keeps no freed memory shows what it holds only in mid-pass.
      script.pass(contender, [&](const Request& request) {
        if (&request == &script.requests[script.pairs()]) held.read();
      });
      warm.arrive_and_wait();
      double sum = 0, count = 0;
      for (const auto end = Clock::now() + 300ms; count == 0 || Clock::now() < end; count++) {
        sum += script.pass(contender);
      }
      means[index] = sum / count;
    });
  }
  for (std::thread& thread : threads) thread.join();
  std::printf("{\"warm_ns\": %f, \"held_mib\": %f}\n", quantile(means, 0.5), held.peak_mib());
}

}  // namespace

int main(int count, char** arguments) {
  const std::string mode = count > 3 ? arguments[3] : "";
  if (count != (mode == "busy" ? 7 : 6)) {
    quit(FAILED, "usage: measure LIBRARY PREFIX MODE WARM_PASSES CAP [KERNELS]\n");
  }
  enter_context();
  std::optional<Kernels> kernels;
  if (mode == "busy") kernels.emplace(arguments[6]);

  std::vector<Script> scripts = read_scripts();
  size_t peak_live = 0;
  for (const Script& script : scripts) peak_live += script.peak_live;
  if (const double cap = std::stod(arguments[5]); cap > 0) leave_only(cap * peak_live);

  Held held;
  const Contender contender(arguments[1], arguments[2]);
  if (mode == "threads") {
    measure_threads(contender, scripts, held);
  } else if (kernels) {
    measure_busy(contender, scripts[0], std::stoi(arguments[4]), held, *kernels);
  } else {
    measure_passes(contender, scripts[0], std::stoi(arguments[4]), held);
  }
  quit(0);
}
