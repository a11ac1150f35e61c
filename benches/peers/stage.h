// What a scenario works with: a contender, streams, kernels that check its blocks, and a clock.
#pragma once
#include <atomic>

#include "kernels.h"

struct Block {
  void* address;
  size_t size;
  unsigned tag;  // no other block has it
};

class Stage {
  const Contender& contender;
  const Kernels& kernels;
  std::atomic<unsigned> next_tag{1};

 public:
  const std::vector<CUstream> streams;
  Held held;

  // A first small request builds the pool, so that its memory counts and its time does not.
  Stage(const Contender& contender, const Kernels& kernels, std::vector<CUstream> made)
      : contender(contender), kernels(kernels), streams(std::move(made)) {
    consume(produce(KIB, streams[0]), streams[0]);
    wait_until_idle();
  }

  Block allocate(size_t size, CUstream stream) {
    void* address = contender.allocate(size, 0, stream);
    if (!address) contender.refused();
    return {address, size, next_tag++};
  }

  void expect_refusal(size_t size, CUstream stream) {
    if (contender.allocate(size, 0, stream)) quit(FAILED, "a request beyond the device succeeded");
  }

  // Frees with the contract of cuMemFreeAsync.
  void release(const Block& block, CUstream stream) {
    const auto function = contender.release_async ? contender.release_async : contender.release;
    function(block.address, block.size, 0, stream);
  }

  // Allocates a block, and queues a kernel that writes it.
  Block produce(size_t size, CUstream stream) {
    const Block block = allocate(size, stream);
    kernels.fill(block.address, block.size, block.tag, stream);
    return block;
  }

  // Queues a kernel that checks a produced block, and frees the block behind it.
  void consume(const Block& block, CUstream stream) {
    kernels.verify(block.address, block.size, block.tag, stream);
    release(block, stream);
  }

  // A model's forward pass. Each layer has a workspace, and its output replaces its input.
  Block forward(size_t size, int layers, CUstream stream) {
    Block input = produce(size, stream);
    for (int layer = 0; layer < layers; layer++) {
      const Block workspace = produce(size / 64, stream), output = produce(size, stream);
      consume(workspace, stream);
      consume(input, stream);
      input = output;
    }
    return input;
  }

  // Gives a stream a past, since a pool may treat a new stream with more care than a busy one.
  void age(CUstream stream) {
    for (size_t step = 0; step < 3000; step++) {
      release(allocate((1 + step % 24) * 8 * KIB, stream), stream);
    }
  }

  void occupy(std::chrono::nanoseconds time, CUstream stream) { kernels.occupy(time, stream); }

  // cuslab gives pages back when a capture ends, so its peak is just before that. The relaxed mode
  // makes a reading safe there.
  CUgraphExec capture(CUstream stream, auto work) {
    CUgraph graph;
    CUgraphExec executable;
    check(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED), "cuStreamBeginCapture");
    work();
    held.read();
    check(contender.end_capture ? contender.end_capture(stream, &graph)
                                : int(cuStreamEndCapture(stream, &graph)),
          "ending the capture");
    check(cuGraphInstantiate(&executable, graph, 0), "cuGraphInstantiate");
    check(cuGraphDestroy(graph), "cuGraphDestroy");
    return executable;
  }

  // The time of `work` on the host. The device's memory is read after the clock.
  Nanos time(auto work) {
    const auto start = Clock::now();
    work();
    const Nanos taken = Clock::now() - start;
    held.read();
    return taken;
  }

  // The mean time of `count` calls of `step`, which is given the call's number.
  Nanos mean_time(int count, auto step) {
    Nanos sum{};
    for (int number = 0; number < count; number++) sum += time([&] { step(number); });
    return sum / count;
  }
};

inline void wait_for(CUstream stream) { check(cuStreamSynchronize(stream), "cuStreamSynchronize"); }

// Makes later work on `to` wait for the work that is now on `from`. It is for one thread only.
inline void hand_over(CUstream from, CUstream to) {
  static CUevent event;
  if (!event) check(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "cuEventCreate");
  check(cuEventRecord(event, from), "cuEventRecord");
  check(cuStreamWaitEvent(to, event, 0), "cuStreamWaitEvent");
}
