//! A tokio server on two threads. Each request is uploaded, goes through a graph, and is downloaded, and
//! no thread waits for the device meanwhile. It needs a GPU and NVRTC.
//!
//! A request is 1,024 little-endian `f32`s, and its reply is their squares. With an address such as
//! `127.0.0.1:7000` as its argument, it serves TCP. With none, it checks the replies to 1,000 clients of its own.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use cudarc::driver::{LaunchConfig, PushKernelArg};
use cuslab::{Buffer, Graph, PinnedBuffer, PinnedPool, Pool};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::task::JoinSet;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const LEN: usize = 1024;
const CLIENTS: usize = 1000;
/// It takes 0.2 ms, as a small model would.
const KERNEL: &str = r#"
extern "C" __global__ void square(const float* x, float* y) {
  for (long long start = clock64(); clock64() - start < 400000;) {}
  y[threadIdx.x] = x[threadIdx.x] * x[threadIdx.x];
}"#;

/// A graph with its input and its output.
struct Model {
    graph: Graph,
    input: Buffer<f32>,
    output: Buffer<f32>,
}

impl Model {
    fn new(pool: &Pool) -> Result<Self> {
        let module = pool.context().load_module(cudarc::nvrtc::compile_ptx(KERNEL)?)?;
        let (square, stream) = (module.load_function("square")?, pool.context().new_stream()?);
        let gpu = pool.on(&stream);
        let input = gpu.alloc_zeros::<f32>(LEN)?;
        let (graph, output) = gpu.capture(|| {
            let (mut output, grid) =
                (gpu.alloc_zeros(LEN)?, LaunchConfig::for_num_elems(LEN as u32));
            // SAFETY: the kernel runs in one block of `LEN` threads, and both buffers have that length.
            unsafe { stream.launch_builder(&square).arg(&input).arg(&mut output).launch(grid) }?;
            Ok::<_, cuslab::Error>(output)
        })?;
        // The graph refers to the module's code.
        std::mem::forget(module);
        Ok(Self { graph, input, output })
    }

    /// Queues the work that replaces the elements of `data` with the reply. The next request can be
    /// queued at once, because it runs behind this one on the stream.
    fn queue(&mut self, data: &mut PinnedBuffer<f32>) -> cuslab::Result<()> {
        let stream = self.input.stream().clone();
        data.copy_to_device(&stream, &mut self.input)?;
        self.graph.launch()?;
        data.copy_from_device(&stream, &self.output)
    }
}

struct Server {
    pinned: PinnedPool,
    model: Mutex<Model>,
    /// The driver makes a launch wait once its queue is full, so only this many requests are in flight.
    places: tokio::sync::Semaphore,
}

impl Server {
    async fn serve(self: Arc<Self>, mut connection: impl AsyncRead + AsyncWrite + Unpin) -> Result {
        let request = receive(&mut connection).await?;
        let place = self.places.acquire().await?;
        let mut data = self.pinned.clone_from_slice(&request)?;
        self.model.lock().expect("no request panics").queue(&mut data)?;
        data.finished().await?;
        drop(place);
        send(&mut connection, &data.to_vec()?).await
    }
}

async fn receive(from: &mut (impl AsyncRead + Unpin)) -> Result<Vec<f32>> {
    let mut bytes = vec![[0; 4]; LEN];
    from.read_exact(bytes.as_flattened_mut()).await?;
    Ok(bytes.into_iter().map(f32::from_le_bytes).collect())
}

async fn send(to: &mut (impl AsyncWrite + Unpin), values: &[f32]) -> Result {
    Ok(to.write_all(&Vec::from_iter(values.iter().flat_map(|it| it.to_le_bytes()))).await?)
}

async fn client(number: usize, mut connection: impl AsyncRead + AsyncWrite + Unpin) -> Result {
    let request = Vec::from_iter((number..number + LEN).map(|it| it as f32));
    send(&mut connection, &request).await?;
    let is_right = receive(&mut connection).await?.into_iter().eq(request.iter().map(|x| x * x));
    if is_right { Ok(()) } else { Err(format!("client {number} got a wrong reply").into()) }
}

#[tokio::main(worker_threads = 2)]
async fn main() -> Result {
    let pool = Pool::open(0)?;
    let pinned = Pool::builder().reserve(2 << 20).build_pinned(pool.context())?;
    let (model, places) = (Mutex::new(Model::new(&pool)?), tokio::sync::Semaphore::new(64));
    let server = Arc::new(Server { pinned, model, places });

    if let Some(address) = std::env::args().nth(1) {
        let listener = tokio::net::TcpListener::bind(address).await?;
        loop {
            let served = server.clone().serve(listener.accept().await?.0);
            tokio::spawn(async { served.await.unwrap_or_else(|error| eprintln!("{error}")) });
        }
    }

    let (start, mut tasks) = (Instant::now(), JoinSet::new());
    for number in 0..CLIENTS {
        let (near, far) = tokio::io::duplex(4 * LEN);
        tasks.spawn(server.clone().serve(near));
        tasks.spawn(client(number, far));
    }
    tasks.join_all().await.into_iter().collect::<Result>()?;
    println!("{CLIENTS} concurrent requests got the right replies in {:.0?}", start.elapsed());
    Ok(())
}
