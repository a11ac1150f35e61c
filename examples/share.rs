//! Passes 1 GiB between two processes with no copy, kills either side, and registers a buffer with NCCL.
//!
//! The program starts itself as the other process, with a Unix socket as its standard input. cudarc loads
//! NCCL as `libnccl.so`, so that name must be on the library path.

#[expect(dead_code, reason = "other examples use the rest")]
mod common;

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use common::{Result, ensure, milliseconds_since};
use cudarc::driver::{DevicePtr, LaunchConfig, PushKernelArg};
use cudarc::nccl::result::NcclError;
use cudarc::nccl::sys as nccl;
use cuslab::{Buffer, Pool, StreamPool};

const SPIN: &str = include_str!("common/spin.cu");
const BYTES: usize = 1 << 30;
const LEN: usize = BYTES / size_of::<u32>();

fn open() -> Result<StreamPool> {
    let pool = Pool::builder().exportable(true).open(0)?;
    Ok(pool.on(&pool.context().new_stream()?))
}

/// Makes the buffer count up from `first`. The copy may still be running on return.
fn write(buffer: &mut Buffer<u32>, first: u32) -> Result {
    let numbers: Vec<u32> = (first..first + LEN as u32).collect();
    Ok(buffer.stream().clone().memcpy_htod(&numbers, buffer)?)
}

fn check(buffer: &Buffer<u32>, first: u32) -> Result {
    let is_right = buffer.stream().clone_dtoh(buffer)?.into_iter().eq(first..first + LEN as u32);
    ensure(is_right, format!("the buffer does not count up from {first}"))
}

/// Exports a buffer that counts up from 1, once a kernel has run for `seconds`.
fn export(gpu: &StreamPool, socket: &UnixStream, seconds: u64) -> Result<Buffer<u32>> {
    let (stream, nanoseconds) = (gpu.stream(), seconds * 1_000_000_000);
    let spin = common::compile(stream.context(), SPIN)?.load_function("spin")?;
    let (mut numbers, mut buffer) = (gpu.alloc_zeros(LEN)?, gpu.alloc_exportable(LEN)?);
    write(&mut numbers, 1)?;
    // SAFETY: the kernel takes one 64-bit number, and touches no memory.
    unsafe {
        stream.launch_builder(&spin).arg(&nanoseconds).launch(LaunchConfig::for_num_elems(1))
    }?;
    stream.memcpy_dtod(&numbers, &mut buffer)?;
    // SAFETY: any bytes are valid `u32`s, and the two processes take turns by `signal`.
    unsafe { buffer.export(socket) }?;
    Ok(buffer)
}

fn import(gpu: &StreamPool, socket: &UnixStream) -> Result<Buffer<u32>> {
    // SAFETY: as for the export.
    Ok(unsafe { gpu.import(socket) }?)
}

fn signal(mut socket: &UnixStream) -> Result {
    Ok(socket.write_all(&[0])?)
}

fn wait_for_signal(mut socket: &UnixStream) -> Result {
    socket.read_exact(&mut [0]).map_err(|_| "the other process has ended".into())
}

fn spawn(role: &str) -> Result<(Child, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    let child =
        Command::new(std::env::current_exe()?).arg(role).stdin(OwnedFd::from(theirs)).spawn()?;
    Ok((child, ours))
}

/// The other process. It keeps its buffer until it is killed.
fn play(role: &str) -> Result {
    let (gpu, socket) = (open()?, UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?));
    let _buffer = match role {
        "exporter" => export(&gpu, &socket, 0)?,
        "slow exporter" => export(&gpu, &socket, 10)?,
        "importer" => {
            signal(&socket)?;
            let mut buffer = import(&gpu, &socket)?;
            check(&buffer, 1)?;
            write(&mut buffer, 2)?;
            gpu.stream().synchronize()?;
            signal(&socket)?;
            buffer
        }
        _ => return Err("this program takes no arguments".into()),
    };
    wait_for_signal(&socket)
}

/// Waits until a message has come, and leaves it in the socket.
fn wait_for_export(socket: &UnixStream) -> Result {
    Ok(rustix::net::recv(socket, &mut [0], rustix::net::RecvFlags::PEEK).map(drop)?)
}

fn kill(mut child: Child) -> Result {
    child.kill()?;
    Ok(child.wait().map(drop)?)
}

/// Checks that the buffer and its pool still work.
fn go_on(gpu: &StreamPool, mut buffer: Buffer<u32>, first: u32) -> Result {
    check(&buffer, first)?;
    write(&mut buffer, 3)?;
    check(&gpu.clone_dtod(&buffer)?, 3)?;
    drop(buffer);
    gpu.stream().synchronize()?;
    gpu.pool().trim()?;
    ensure(gpu.pool().stats().held_bytes == 0, "the pool has kept the shared memory")
}

fn outlive_the_exporter(gpu: &StreamPool) -> Result {
    let (child, socket) = spawn("exporter")?;
    wait_for_export(&socket)?;
    let (free, start) = (gpu.stream().context().mem_get_info()?.0, Instant::now());
    let buffer = import(gpu, &socket)?;
    let milliseconds = milliseconds_since(start);
    let taken = free.saturating_sub(gpu.stream().context().mem_get_info()?.0);
    println!("importing 1 GiB takes {milliseconds:.1} ms and {} MiB of the device", taken >> 20);
    ensure(taken < BYTES / 16, "the import has made a copy")?;
    kill(child)?;
    go_on(gpu, buffer, 1)?;
    println!("the importer goes on after the exporter is killed");
    Ok(())
}

fn outlive_a_busy_exporter(gpu: &StreamPool) -> Result {
    let (child, socket) = spawn("slow exporter")?;
    wait_for_export(&socket)?;
    let killer = std::thread::spawn(|| {
        std::thread::sleep(Duration::from_millis(500));
        kill(child).is_ok()
    });
    let outcome = import(gpu, &socket);
    ensure(killer.join().unwrap_or(false), "the exporter could not be killed")?;
    let error = outcome.err().ok_or("a buffer was imported before it had been written")?;
    ensure(matches!(error.downcast_ref(), Some(cuslab::Error::Sharing(_))), error.to_string())?;
    println!("an exporter that is killed while the importer waits gives an error: {error}");
    Ok(())
}

fn outlive_the_importer(gpu: &StreamPool) -> Result {
    let (child, socket) = spawn("importer")?;
    wait_for_signal(&socket)?;
    // The importer is ready, so only the export's event keeps it from reading too early.
    let buffer = export(gpu, &socket, 1)?;
    wait_for_signal(&socket)?;
    kill(child)?;
    go_on(gpu, buffer, 2)?;
    println!("the exporter reads what the importer wrote, and goes on after that one is killed");
    Ok(())
}

fn register_with_nccl(gpu: &StreamPool) -> Result {
    // SAFETY: it only loads NCCL, whose initialisers ask nothing of the program.
    let is_present = unsafe { nccl::is_culib_present() };
    ensure(is_present, "libnccl.so is not on the library path; a link to libnccl.so.2 will do")?;
    let explain =
        |error: NcclError| format!("NCCL returned {:?}; NCCL_DEBUG=WARN shows why", error.0);
    let buffers = [gpu.alloc_zeros::<u32>(LEN)?, gpu.alloc_exportable(LEN)?];
    let (mut comm, mut handle) = (std::ptr::null_mut(), std::ptr::null_mut());
    // SAFETY: each pointer is valid, and each buffer outlives its registration.
    unsafe {
        nccl::ncclCommInitAll(&mut comm, 1, [0].as_ptr()).result().map_err(explain)?;
        for buffer in &buffers {
            let address = buffer.device_ptr(gpu.stream()).0 as *mut _;
            nccl::ncclCommRegister(comm, address, BYTES, &mut handle).result().map_err(explain)?;
            ensure(!handle.is_null(), "NCCL has ignored the buffer")?;
            nccl::ncclCommDeregister(comm, handle).result().map_err(explain)?;
        }
        nccl::ncclCommDestroy(comm).result().map_err(explain)?;
    }
    println!("ncclCommRegister accepts an ordinary buffer of the pool and an exportable one");
    Ok(())
}

fn main() -> Result {
    if let Some(role) = std::env::args().nth(1) {
        return play(&role);
    }
    let (_context, gpu) = (common::context()?, open()?);
    outlive_the_exporter(&gpu)?;
    outlive_a_busy_exporter(&gpu)?;
    outlive_the_importer(&gpu)?;
    register_with_nccl(&gpu)
}
