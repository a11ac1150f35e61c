//! How much overflow would have carried a run past its last failure.

use serde::Serialize;

use super::probes::{Probe, try_each};
use super::simulate::Simulator;
use super::subject::Subject;
use crate::Builder;
use crate::trace::replay::Target;
use crate::trace::targets::{MOST_SIMULATED_BYTES, Simulated};
use crate::tuning::Tuning;

const GIB: u64 = 1 << 30;
/// A request that lacks more than this is a probe or a mistake.
const MOST: u64 = 256 * GIB;
/// A program that has written a snapshot records PyTorch's history. That raises an error on the back end
/// which `cuslab run --overflow` would choose.
const KEEP_ALLOCATOR: &str = "PYTORCH_CUDA_ALLOC_CONF=backend:native ";
const WHY_KEEP_ALLOCATOR: &str = "Recording a snapshot needs PyTorch's own allocator, which keeps host pages \
    until torch.cuda.empty_cache(). Once the program no longer records, leave out PYTORCH_CUDA_ALLOC_CONF, \
    and its speed comes back after each spike.";

#[derive(Serialize)]
pub struct Overflow {
    /// What the trace needs on the host, with the request that failed.
    pub needed_bytes: u64,
    /// The value of `CUSLAB`.
    variable: String,
    pub command: String,
    /// Explains the start of the command, if that needs it.
    pub note: Option<&'static str>,
}

impl Overflow {
    /// `is_limit` says that the probe's room is a pool's limit. `None` if no overflow is needed, or none would do.
    pub fn new(
        simulator: &Simulator,
        subject: &Subject,
        probe: Probe,
        is_limit: bool,
    ) -> Option<Self> {
        let within = probe.within.filter(|&within| probe.needed.saturating_sub(within) <= MOST)?;
        // A limit takes the place of the device, whose margin is added below.
        let has_overflowed = probe.needed - probe.size > within;
        let earlier_room = if has_overflowed { within } else { simulator.device_bytes.max(within) };
        let settings = Builder::default().limit(earlier_room as usize).overflow(2 * MOST as usize);
        let pool = Simulated::on_device(MOST_SIMULATED_BYTES, settings).ok()?;
        (try_each(simulator, &pool, &[probe]) == [true]).then_some(())?;
        let on_host =
            Some(pool.stats().ok()?.peak_overflow_bytes as u64).filter(|&bytes| bytes > 0)?;
        let needed_bytes = on_host + if is_limit { 0 } else { Tuning::default().margin_of(within) };

        // The program would have gone on to need more, and a pool takes host memory only when it must.
        let size = format!("{}GiB", (2 * needed_bytes).max(within / 2).div_ceil(GIB));
        let settings =
            is_limit.then(|| ("limit", within.to_string())).into_iter().chain([("overflow", size)]);
        let (pairs, flags): (Vec<_>, Vec<_>) = settings
            .map(|(key, value)| (format!("{key}={value}"), format!("--{key} {value}")))
            .unzip();
        let (start, note) = match simulator.trace.is_snapshot {
            true => (KEEP_ALLOCATOR, Some(WHY_KEEP_ALLOCATOR)),
            false => ("", None),
        };
        let program = subject.program.unwrap_or("PROGRAM");
        let command = format!("{start}cuslab run {} -- {program}", flags.join(" "));
        Some(Self { needed_bytes, variable: pairs.join(","), command, note })
    }
}
