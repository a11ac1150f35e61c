//! The memory traffic of an inference server that swaps between two models.
//!
//! Each request has a stream of its own and a KV cache that grows in place. It reads the shared weights,
//! and then goes through the model's graph. Copies stand for the kernels, so the host knows every answer,
//! and memory that is reused too early or lost in a sleep gives a wrong one.
//!
//! An optional argument gives the number of requests in place of 100,000.

#[expect(dead_code, reason = "other examples use the rest")]
mod common;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use common::{Result, ensure, milliseconds_since, report_target};
use cudarc::driver::CudaContext;
use cuslab::{Buffer, Pool, StreamPool};

const ROUNDS: usize = 10;
const IN_FLIGHT: usize = 8;
const LAYERS: usize = 16;
const LAYER_LEN: usize = 1 << 20;
/// A cache grows by up to `LONGEST_STEP` elements at a time, in up to `MOST_STEPS` steps.
const MOST_STEPS: usize = 4;
const LONGEST_STEP: usize = 3 << 17;
/// The graph takes this many elements from the start of each step.
const TOKEN_LEN: usize = 16;
const STATE_LEN: usize = MOST_STEPS * TOKEN_LEN;

fn weight(model: usize, layer: usize, index: usize) -> u32 {
    (((1 + model) * LAYERS + layer) * LAYER_LEN + index) as u32
}

/// The layer, the start and the length of the weights that each step of a request adds to its cache.
fn steps(request: usize) -> impl Iterator<Item = (usize, usize, usize)> {
    let mix = move |salt: usize| (request * 31 + salt).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
    (0..=mix(0) % MOST_STEPS).map(move |step| {
        let len = TOKEN_LEN + mix(step + 1) % (LONGEST_STEP - TOKEN_LEN);
        (mix(step + 11) % LAYERS, mix(step + 21) % (LAYER_LEN - len), len)
    })
}

/// The last of the model's weights, and then the request's tokens, padded with zeros.
fn right_answer(model: usize, request: usize) -> Vec<u32> {
    let tokens = steps(request).map(|(layer, start, _)| (layer, start));
    let parts = [(LAYERS - 1, LAYER_LEN - TOKEN_LEN)].into_iter().chain(tokens);
    let numbers =
        |(layer, start)| (start..start + TOKEN_LEN).map(move |at| weight(model, layer, at));
    parts.flat_map(numbers).chain(std::iter::repeat(0)).take(TOKEN_LEN + STATE_LEN).collect()
}

struct Model {
    index: usize,
    pool: Pool,
    /// The stream on which requests take turns in the graph.
    gpu: StreamPool,
    layers: Vec<Buffer<u32>>,
    input: Buffer<u32>,
    graph: cuslab::Graph,
    output: Buffer<u32>,
}

/// A request whose work is queued. Its buffer keeps its stream alive.
struct Running {
    request: usize,
    start: Instant,
    answer: Buffer<u32>,
}

impl Model {
    fn load(context: &Arc<CudaContext>, index: usize) -> Result<Self> {
        let (pool, stream) = (Pool::new(context)?, context.new_stream()?);
        let gpu = pool.on(&stream);
        let load = |layer| {
            let numbers: Vec<u32> = (0..LAYER_LEN).map(|at| weight(index, layer, at)).collect();
            gpu.labeled("weights").clone_htod(&numbers)
        };
        let layers: Vec<_> = (0..LAYERS).map(load).collect::<cuslab::Result<_>>()?;
        let input = gpu.labeled("activations").alloc_zeros::<u32>(STATE_LEN)?;
        let (graph, output) = gpu.capture(|| -> Result<_> {
            let mut scratch = gpu.alloc_zeros::<u32>(TOKEN_LEN + STATE_LEN)?;
            let last = layers[LAYERS - 1].slice(LAYER_LEN - TOKEN_LEN..);
            stream.memcpy_dtod(&last, &mut scratch.slice_mut(..TOKEN_LEN))?;
            stream.memcpy_dtod(&input, &mut scratch.slice_mut(TOKEN_LEN..))?;
            Ok(gpu.clone_dtod(&scratch)?)
        })?;
        Ok(Self { index, pool, gpu, layers, input, graph, output })
    }

    /// Queues all of a request's work, and drops its cache while that work is still running.
    fn start(&mut self, request: usize) -> Result<Running> {
        let start = Instant::now();
        let stream = self.pool.context().new_stream()?;
        let gpu = self.pool.on(&stream);
        let mut cache = gpu.labeled("KV cache").growable::<u32>(MOST_STEPS * LONGEST_STEP)?;
        let mut starts = Vec::new();
        for (layer, from, len) in steps(request) {
            let end = cache.len();
            cache.resize_zeros(end + len)?;
            let weights = self.layers[layer].slice(from..from + len);
            stream.memcpy_dtod(&weights, &mut cache.slice_mut(end..))?;
            starts.push(end);
        }
        let mut answer = gpu.alloc_zeros::<u32>(self.output.len())?;

        // cudarc orders the model's stream and the request's by the buffers that they share.
        let shared = self.gpu.stream();
        shared.memset_zeros(&mut self.input)?;
        for (step, start) in starts.into_iter().enumerate() {
            let token = cache.slice(start..start + TOKEN_LEN);
            shared.memcpy_dtod(&token, &mut self.input.slice_mut(step * TOKEN_LEN..))?;
        }
        self.graph.launch()?;
        shared.memcpy_dtod(&self.output, &mut answer)?;
        Ok(Running { request, start, answer })
    }

    /// Returns each request's milliseconds, in rising order.
    fn serve(&mut self, mut requests: std::ops::Range<usize>) -> Result<Vec<f64>> {
        let (mut running, mut latencies) = (VecDeque::new(), Vec::new());
        loop {
            for request in requests.by_ref().take(IN_FLIGHT - running.len()) {
                running.push_back(self.start(request)?);
            }
            let Some(Running { request, start, answer }) = running.pop_front() else { break };
            let is_right =
                answer.stream().clone_dtoh(&answer)? == right_answer(self.index, request);
            ensure(
                is_right,
                format!("model {} has given request {request} a wrong answer", self.index),
            )?;
            latencies.push(milliseconds_since(start));
        }
        latencies.sort_by(f64::total_cmp);
        Ok(latencies)
    }

    fn sleep(&self) -> Result {
        // SAFETY: no request is running, and none starts before the wake. Each writes the input anew.
        unsafe { self.pool.sleep(&["activations"]) }?;
        ensure(self.pool.stats().held_bytes == 0, "a sleeping model holds device memory")
    }
}

/// The memory that this process has resident on the host, in MiB.
fn host_mebibytes() -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
    Ok(kibibytes.ok_or("the system does not tell the resident memory")?.trim().parse::<f64>()?
        / 1024.0)
}

fn main() -> Result {
    let count: usize = std::env::args().nth(1).map_or(Ok(100_000), |text| text.parse())?;
    let (context, each) = (common::context()?, count.div_ceil(ROUNDS).max(1));
    let mut models = [Model::load(&context, 0)?, Model::load(&context, 1)?];
    models.iter().try_for_each(Model::sleep)?;

    println!("requests  model  held MiB  host MiB  median ms  99th percentile ms");
    let mut rounds = Vec::new();
    for round in 0..ROUNDS {
        let model = &mut models[round % 2];
        model.pool.wake()?;
        let latencies = model.serve(round * each..(round + 1) * each)?;
        let (held, host) = ((model.pool.stats().held_bytes >> 20) as f64, host_mebibytes()?);
        let [median, tail] = [50, 99].map(|percent| latencies[latencies.len() * percent / 100]);
        let (served, index) = ((round + 1) * each, model.index);
        println!("{served:8} {index:6} {held:9.0} {host:9.0} {median:10.3} {tail:19.3}");
        rounds.push([held, host, median]);
        model.sleep()?;
    }

    // The first round of each model warms it up.
    let most = |rounds: &[[f64; 3]], at: usize| rounds.iter().map(|it| it[at]).fold(0.0, f64::max);
    let [held, host, latency] =
        [0, 1, 2].map(|at| [2..6, 6..ROUNDS].map(|it| most(&rounds[it], at)));
    println!("every answer is right; the last four rounds against the four before them:");
    println!("held {:.0} MiB against {:.0}", held[1], held[0]);
    let [host, latency] = [host, latency].map(|[before, last]| last / before);
    println!("host memory {host:.2} times, latency {latency:.2} times");
    report_target("the latency rises by at most 10%", latency <= 1.1);
    // Timing decides how many of the requests in flight still have their caches.
    let caches = (IN_FLIGHT * MOST_STEPS * LONGEST_STEP * size_of::<u32>()) >> 20;
    ensure(held[1] <= held[0] + caches as f64, "the held bytes have risen")?;
    ensure(host <= 1.1, "the host memory has risen by more than 10%")
}
