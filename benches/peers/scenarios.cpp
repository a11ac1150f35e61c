// Shapes of real programs that are hard for a pool.
//
//   scenarios                               lists each name and what it times, with a tab between
//   scenarios LIBRARY PREFIX KERNELS NAME   plays one, and prints its figures as JSON
#include <deque>
#include <random>
#include <thread>

#include "stage.h"

namespace {

// Far longer than any growth of a pool here, so that a wait for it shows.
constexpr auto LONG_KERNEL = 200ms;

// Four threads answer short queries, while a batch job frees memory on both sides of long kernels.
Nanos queries_beside_a_batch_job(Stage& stage) {
  constexpr int WORKERS = 4, WARM_UP = 50, QUERIES = 200;
  for (CUstream stream : stage.streams) stage.age(stream);
  std::vector<double> latencies(WORKERS * QUERIES);
  std::atomic<int> finished = 0;
  std::vector<std::thread> workers;
  for (int worker = 0; worker < WORKERS; worker++) {
    workers.emplace_back([&, worker] {
      enter_context();
      CUstream stream = stage.streams[worker];
      std::minstd_rand numbers(worker + 1);
      for (int query = -WARM_UP; query < QUERIES; query++) {
        const size_t size = (2 + numbers() % 160) * 256 * KIB;
        const auto start = Clock::now();
        stage.consume(stage.forward(size, 1, stream), stream);
        wait_for(stream);
        if (query >= 0) latencies[worker * QUERIES + query] = Nanos(Clock::now() - start).count();
        std::this_thread::sleep_for(1ms);
      }
      finished++;
    });
  }
  for (CUstream batch = stage.streams[WORKERS]; finished < WORKERS; wait_for(batch)) {
    const Block features = stage.forward(56 * MIB, 1, batch);
    stage.occupy(25ms, batch);
    stage.consume(features, batch);
  }
  for (std::thread& worker : workers) worker.join();
  return Nanos(quantile(latencies, 0.99));
}

// A trainer is done with a block and goes on to long work. An evaluator then needs that memory, and
// has no reason to wait for the work.
Nanos request_beside_later_work(Stage& stage) {
  CUstream trainer = stage.streams[0], evaluator = stage.streams[1];
  stage.age(trainer);
  stage.consume(stage.produce(GIB, trainer), trainer);
  wait_for(trainer);
  stage.occupy(LONG_KERNEL, trainer);
  return stage.time([&] {
    stage.consume(stage.produce(960 * MIB, evaluator), evaluator);
    wait_for(evaluator);
  });
}

// A server makes a stream for each request, and destroys it after the answer.
Nanos stream_for_each_request(Stage& stage) {
  return stage.mean_time(250, [&](int request) {
    CUstream stream = new_stream();
    stage.consume(stage.forward((6 + request % 5 * 3) * MIB, 6, stream), stream);
    wait_for(stream);
    check(cuStreamDestroy(stream), "cuStreamDestroy");
  });
}

// Each frame is decoded on a stream that is destroyed at once. An encoder keeps the last six.
Nanos results_outlive_streams(Stage& stage) {
  CUstream encoder = stage.streams[0];
  std::deque<Block> frames;
  return stage.mean_time(300, [&](int) {
    CUstream decoder = new_stream();
    frames.push_back(stage.forward(3840 * 2160 * 3, 1, decoder));
    hand_over(decoder, encoder);
    check(cuStreamDestroy(decoder), "cuStreamDestroy");
    if (frames.size() > 6) {
      stage.consume(frames.front(), encoder);
      frames.pop_front();
    }
    wait_for(encoder);
  });
}

// Models have a stream each and run one at a time, so one model's memory is enough for all.
Nanos streams_take_turns(Stage& stage) {
  const int models = stage.streams.size();
  for (CUstream stream : stage.streams) stage.age(stream);
  return stage.mean_time(4 * models, [&](int turn) {
    const int model = turn % models;
    CUstream stream = stage.streams[model];
    stage.consume(stage.forward((120 + model % 4 * 20) * MIB, 3, stream), stream);
    wait_for(stream);
  });
}

// Loading leaves small weights between the holes of their staging copies, all over the device. A
// cache then asks for blocks that fit in no hole.
Nanos fragmented_full_device(Stage& stage) {
  CUstream stream = stage.streams[0];
  std::vector<Block> staging, kept;
  for (int layer = 0; layer < 56; layer++) {
    staging.push_back(stage.produce(95 * MIB, stream));
    kept.push_back(stage.produce(5 * MIB, stream));
  }
  for (const Block& block : staging) stage.consume(block, stream);
  wait_for(stream);
  stage.held.read();
  const Nanos mean = stage.mean_time(8, [&](int) {
    kept.push_back(stage.produce(320 * MIB, stream));
    wait_for(stream);
  });
  for (const Block& block : kept) stage.consume(block, stream);
  return mean;
}

// The only room for a request is in scattered blocks that were freed behind a running kernel. The
// stream may wait for those, but the host has no need to.
Nanos full_device_busy_stream(Stage& stage) {
  CUstream stream = stage.streams[0];
  std::vector<Block> dropped, kept;
  for (int index = 0; index < 27; index++) {
    (index % 3 ? dropped : kept).push_back(stage.produce(96 * MIB, stream));
  }
  stage.occupy(LONG_KERNEL, stream);
  for (const Block& block : dropped) stage.consume(block, stream);
  const Nanos taken = stage.time([&] { kept.push_back(stage.produce(768 * MIB, stream)); });
  for (const Block& block : kept) stage.consume(block, stream);
  return taken;
}

// The mean time of a step that is too short to time alone, in a round that follows one to warm up.
Nanos warm_cost(Stage& stage, auto step) {
  constexpr int STEPS = 6000;
  auto round = [&] {
    for (int number = 0; number < STEPS; number++) step(number);
  };
  stage.time(round);
  wait_until_idle();
  return stage.time(round) / STEPS;
}

// A loader allocates each batch, and a trainer frees it. Only a few batches have kernels, whose
// launches would hide the cost.
Nanos free_on_the_consumer(Stage& stage) {
  CUstream loader = stage.streams[0], trainer = stage.streams[1];
  return warm_cost(stage, [&](int number) {
    const bool checked = number % 200 == 0;
    const size_t size = 1536 * KIB;
    const Block batch = checked ? stage.produce(size, loader) : stage.allocate(size, loader);
    hand_over(loader, trainer);
    checked ? stage.consume(batch, trainer) : stage.release(batch, trainer);
  });
}

// Each connection has a stream, and any of them may be the next to need a buffer. No kernel runs.
Nanos stream_for_each_connection(Stage& stage) {
  std::minstd_rand numbers;
  return warm_cost(stage, [&](int) {
    CUstream stream = stage.streams[numbers() % stage.streams.size()];
    stage.release(stage.allocate((48 * KIB) << (numbers() % 9), stream), stream);
  });
}

// A tuner starts with batches that are too large for the device, and then runs one that fits.
Nanos batch_that_cannot_fit(Stage& stage) {
  CUstream stream = stage.streams[0];
  const Block weights = stage.produce(200 * MIB, stream);
  const Nanos mean = stage.mean_time(3, [&](int attempt) {
    stage.expect_refusal((20 * GIB) >> attempt, stream);
  });
  stage.consume(stage.forward(50 * MIB, 1, stream), stream);
  stage.consume(weights, stream);
  return mean;
}

// A server captures its model for each batch size, and then launches the graphs in turn.
Nanos graph_for_each_batch_size(Stage& stage) {
  CUstream stream = stage.streams[0];
  auto infer = [&](size_t batch) {
    stage.consume(stage.forward(batch * 3 * MIB, 4, stream), stream);
  };
  infer(1);
  wait_for(stream);
  Nanos sum{};
  std::vector<CUgraphExec> graphs;
  for (size_t batch : {1, 2, 4, 8, 12, 16, 24, 32, 40, 48, 56, 64}) {
    sum += stage.time([&] { graphs.push_back(stage.capture(stream, [&] { infer(batch); })); });
  }
  for (CUgraphExec graph : graphs) {
    sum += stage.time([&] {
      check(cuGraphLaunch(graph, stream), "cuGraphLaunch");
      wait_for(stream);
    });
  }
  return sum / graphs.size();
}

struct Scenario {
  const char* name;
  const char* timed;
  Nanos (*play)(Stage&);
  size_t streams;
  size_t room = 0;  // what is left free on the device, if not all of it
};

const Scenario SCENARIOS[] = {
    {"queries-beside-a-batch-job", "A query, 99th percentile", queries_beside_a_batch_job, 5},
    {"request-beside-later-work", "The request and its kernels", request_beside_later_work, 2,
     1536 * MIB},
    {"stream-for-each-request", "A request", stream_for_each_request, 1},
    {"results-outlive-streams", "A frame", results_outlive_streams, 1},
    {"streams-take-turns", "A turn", streams_take_turns, 20},
    {"fragmented-full-device", "A request and its kernel", fragmented_full_device, 1, 6 * GIB},
    {"full-device-busy-stream", "The request, on the host", full_device_busy_stream, 1, 3 * GIB},
    {"free-on-the-consumer", "An allocation, an event and a free", free_on_the_consumer, 2},
    {"stream-for-each-connection", "An allocation and its free", stream_for_each_connection, 600},
    {"batch-that-cannot-fit", "A refusal", batch_that_cannot_fit, 1, 4 * GIB},
    {"graph-for-each-batch-size", "A capture and its first launch", graph_for_each_batch_size, 1},
};

}  // namespace

int main(int count, char** arguments) {
  if (count == 1) {
    for (const Scenario& each : SCENARIOS) std::printf("%s\t%s\n", each.name, each.timed);
    return 0;
  }
  if (count != 5) quit(FAILED, "usage: scenarios [LIBRARY PREFIX KERNELS NAME]\n");
  const std::string name = arguments[4];
  const Scenario* scenario = std::ranges::find(SCENARIOS, name, &Scenario::name);
  if (scenario == std::end(SCENARIOS)) quit(FAILED, "no scenario is called " + name);

  enter_context();
  const Kernels kernels(arguments[3]);
  const Contender contender(arguments[1], arguments[2]);
  std::vector<CUstream> streams(scenario->streams);
  std::ranges::generate(streams, new_stream);
  if (scenario->room) leave_only(scenario->room);

  Stage stage(contender, kernels, streams);
  const Nanos time = scenario->play(stage);
  kernels.finish();
  std::printf("{\"time_us\": %f, \"held_mib\": %f}\n", time / 1us, stage.held.peak_mib());
  quit(0);
}
