//! Sums pool buffers over all visible devices with NCCL, with one thread and one pool for each.
//!
//! cudarc loads NCCL as `libnccl.so`, so that name must be on the library path. pip's package has only
//! `libnccl.so.2`, so link the one name to the other:
//!
//! ```sh
//! ln -s "$(python -c 'import nvidia.nccl as n; print(n.__path__[0])')/lib/libnccl.so.2" target/libnccl.so
//! LD_LIBRARY_PATH=target:$LD_LIBRARY_PATH cargo run --example nccl
//! ```

use std::error::Error;
use std::process::exit;

use cudarc::driver::CudaContext;
use cudarc::nccl::result::NcclError;
use cudarc::nccl::{Comm, Id, ReduceOp};
use cuslab::Pool;

const ROUNDS: usize = 20;

fn explain(error: NcclError) -> String {
    format!("NCCL returned {:?}; NCCL_DEBUG=WARN shows why", error.0)
}

/// What `rank` adds to element `index` of a round's sum.
fn term(rank: usize, round: usize, index: usize) -> u32 {
    ((rank + 1) * (index % 1009) + round) as u32
}

fn run_rank(pool: &Pool, ranks: usize, id: Id) -> Result<(), Box<dyn Error>> {
    let rank = pool.context().ordinal();
    pool.context().bind_to_thread()?;
    let stream = pool.context().new_stream()?;
    let gpu = pool.on(&stream);
    let comm = Comm::from_rank(stream.clone(), rank, ranks, id).map_err(explain)?;

    let mut sums = Vec::new();
    for round in 0..ROUNDS {
        let terms: Vec<u32> = (0..1 << round).map(|index| term(rank, round, index)).collect();
        let input = gpu.clone_htod(&terms)?;
        let mut sum = gpu.alloc_zeros::<u32>(terms.len())?;
        if round % 2 == 0 {
            comm.all_reduce(&input, &mut sum, &ReduceOp::Sum).map_err(explain)?;
        } else {
            // A group takes only cudarc's own views, so the buffers are lent.
            // SAFETY: the collective runs on `stream`, and the group ends before the loans do.
            let (input, mut sum) = unsafe { (input.lend(&stream)?, sum.lend_mut(&stream)?) };
            let mut group = comm.group();
            group
                .all_reduce(input.as_view(), sum.as_view_mut(), &ReduceOp::Sum)
                .map_err(explain)?;
        }
        sums.push(sum);
        // `input` is dropped here without a wait. Its block is reused only behind the collective.
    }

    for (round, sum) in sums.iter().enumerate() {
        let found = stream.clone_dtoh(sum)?;
        stream.synchronize()?;
        for (index, found) in found.into_iter().enumerate() {
            let expected: u32 = (0..ranks).map(|rank| term(rank, round, index)).sum();
            if found != expected {
                return Err(format!("sum {round} has {found} at {index}, not {expected}").into());
            }
        }
    }
    let allocations = pool.stats().allocations;
    println!("device {rank} of {ranks}: {ROUNDS} sums are right, from {allocations} allocations");
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    // Without a driver this is an error, where cudarc's calls below would panic.
    let mut pools = vec![Pool::open(0)?];
    let ranks = CudaContext::device_count()? as usize;
    for ordinal in 1..ranks {
        pools.push(Pool::open(ordinal)?);
    }
    // Mapped pages need their own grant for a peer, in case NCCL reaches straight into a buffer.
    for (owner, pool) in pools.iter().enumerate() {
        for peer in (0..ranks).filter(|&peer| peer != owner) {
            if let Err(error) = pool.share_with(pools[peer].context()) {
                eprintln!("device {peer} has no direct access to device {owner}: {error}");
            }
        }
    }

    // SAFETY: it only loads NCCL, whose initialisers ask nothing of the program.
    if !unsafe { cudarc::nccl::sys::is_culib_present() } {
        return Err("libnccl.so is not on the library path; a link to libnccl.so.2 will do".into());
    }
    let id = Id::new().map_err(explain)?;

    std::thread::scope(|scope| {
        for (rank, pool) in pools.iter().enumerate() {
            scope.spawn(move || {
                if let Err(error) = run_rank(pool, ranks, id) {
                    // The other ranks would wait for this one for ever.
                    eprintln!("device {rank}: {error}");
                    exit(1);
                }
            });
        }
    });
    Ok(())
}
