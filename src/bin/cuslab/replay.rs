//! `cuslab replay`.

use std::fmt::Display;
use std::io::{Write, stdout};
use std::sync::Arc;

use cudarc::driver::CudaContext;
use cuslab::trace::read::Trace;
use cuslab::trace::replay::{Outcome, Target, measure};
use cuslab::trace::targets::{DriverAllocator, Simulated, SimulatedDevice, gpu};
use cuslab::trace::{Bytes, STRATEGIES, parse_size};
use cuslab::{Backing, Builder, Error, Strategy};

use crate::progress::Progress;
use crate::source::Source;
use crate::{Failure, note};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    source: Source,
    /// first-fit, buddy or caching [default: a table of all three, or caching with --json]
    #[arg(long)]
    strategy: Option<Strategy>,
    /// The most that the pool may hold: bytes, or with a unit as in 512MiB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    limit: Option<usize>,
    /// Use up to this much host memory where the device or the limit has no more room
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    overflow: Option<usize>,
    /// Move pages rather than hold more than this share above the peak live bytes, as in 0.05
    #[arg(long, value_name = "SHARE", allow_negative_numbers = true)]
    slack: Option<f64>,
    /// Take this much from the driver before the first request
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    reserve: Option<usize>,
    /// Use fixed cuMemAlloc slabs instead of mapped pages
    #[arg(long)]
    slabs: bool,
    /// How often to run the trace; the passes after the first are timed
    #[arg(long, value_name = "N", default_value_t = 6, value_parser = clap::value_parser!(u32).range(1..))]
    passes: u32,
    /// Use a simulated device even if there is a GPU; --device-memory implies this
    #[arg(long)]
    simulate: bool,
    /// Print one JSON object for one strategy
    #[arg(long)]
    json: bool,
}

struct Run<'a> {
    options: &'a Options,
    trace: Trace,
    gpu: Option<Arc<CudaContext>>,
    /// It is used if there is no GPU.
    simulated: SimulatedDevice,
}

pub fn run(options: &Options) -> Result<(), Failure> {
    let trace = options.source.read()?;
    let chosen_bytes = options.source.device_memory;
    let simulated = SimulatedDevice::new(chosen_bytes, &trace);
    let no_gpu =
        |error| note(format_args!("no GPU could be opened ({error}), so one is simulated"));
    let simulate = options.simulate || chosen_bytes.is_some();
    let gpu = if simulate { None } else { gpu().map_err(no_gpu).ok() };
    let device = gpu.as_ref().map_or(Ok(simulated.to_string()), |gpu| gpu.name())?;
    let run = Run { options, trace, gpu, simulated };
    if options.json { run.json(&device) } else { run.table(&device) }
}

impl Run<'_> {
    fn measure(&self, name: &str, target: &impl Target, passes: u32) -> Result<Outcome, Error> {
        let mut progress = Progress::new();
        measure(&self.trace, target, passes as usize, |pass| {
            progress.show(format_args!("{name}: pass {pass} of {passes}"))
        })
    }

    fn pool(&self, strategy: Strategy) -> Result<Outcome, Error> {
        let Options { limit, overflow, slack, reserve, slabs, passes, .. } = *self.options;
        let mut settings = Builder::default().strategy(strategy).reserve(reserve.unwrap_or(0));
        settings = limit.into_iter().fold(settings, Builder::limit);
        settings = overflow.into_iter().fold(settings, Builder::overflow);
        settings = slack.into_iter().fold(settings, Builder::slack);
        settings = settings.backing(if slabs { Backing::Slabs } else { Backing::Auto });
        match &self.gpu {
            Some(gpu) => self.measure(&strategy.to_string(), &settings.build(gpu)?, passes),
            None => {
                let pool = Simulated::on_device(self.simulated.bytes, settings)?;
                self.measure(&strategy.to_string(), &pool, passes)
            }
        }
    }

    fn json(&self, device: &str) -> Result<(), Failure> {
        let strategy = self.options.strategy.unwrap_or_default();
        let Outcome { stats, start_stats, first_stats, first_pass_ms, ns_per_pair } =
            self.pool(strategy)?;
        let object = serde_json::json!({
            "device": device,
            "simulated": self.gpu.is_none(),
            "strategy": strategy.to_string(),
            "passes": self.options.passes,
            "allocations": self.trace.allocations,
            "peak_live_bytes": self.trace.peak_live_bytes,
            "peak_held_bytes": stats.peak_held_bytes,
            "overflow_bytes": stats.overflow_bytes,
            "peak_overflow_bytes": stats.peak_overflow_bytes,
            "driver_allocations": stats.driver_allocations,
            "startup_driver_allocations": start_stats.driver_allocations,
            "warm_driver_allocations": stats.driver_allocations - first_stats.driver_allocations,
            "driver_frees": stats.driver_frees,
            "page_moves": stats.page_moves,
            "first_pass_ms": first_pass_ms,
            "ns_per_pair": ns_per_pair,
            "warnings": self.trace.warnings,
        });
        Ok(writeln!(stdout(), "{object}")?)
    }

    fn table(&self, device: &str) -> Result<(), Failure> {
        let (Trace { allocations, peak_live_bytes: live, .. }, passes) =
            (&self.trace, self.options.passes);
        let mut out = stdout();
        // The last column is there only with an overflow.
        let last = |cell: &dyn Display| {
            self.options.overflow.map_or(String::new(), |_| format!("{cell:>15}"))
        };
        writeln!(out, "{allocations} allocations, peak live {} ({live} bytes)", Bytes(*live))?;
        writeln!(out, "{device}, {passes} pass{}\n", if passes == 1 { "" } else { "es" })?;
        writeln!(
            out,
            "{:<16}{:>12}{:>12}{:>11}{:>20}{:>12}{}",
            "",
            "ns per pair",
            "peak held",
            "held/live",
            "driver allocations",
            "page moves",
            last(&"peak overflow")
        )?;

        // One allocator that runs out of memory does not hide the others.
        let mut failure = None;
        let mut row = |name: &str, outcome: Result<Outcome, Error>, is_pool: bool| match outcome {
            Ok(Outcome { stats, start_stats, ns_per_pair, .. }) => {
                let held = stats.peak_held_bytes as u64;
                let ratio = if *live == 0 {
                    "-".into()
                } else {
                    format!("{:.3}", held as f64 / *live as f64)
                };
                let counts =
                    [stats.driver_allocations - start_stats.driver_allocations, stats.page_moves];
                let [calls, moves] =
                    counts.map(|count| if is_pool { count.to_string() } else { "-".into() });
                writeln!(
                    out,
                    "{name:<16}{ns_per_pair:>12.1}{:>12}{ratio:>11}{calls:>20}{moves:>12}{}",
                    Bytes(held),
                    last(&Bytes(stats.peak_overflow_bytes as u64))
                )
            }
            Err(error) if is_pool => {
                failure.get_or_insert(format!("{name}: {error}"));
                writeln!(out, "{name:<16}{:>12}", "failed")
            }
            Err(error) => writeln!(out, "{name:<16}{error}"),
        };
        for strategy in self.options.strategy.map_or(STRATEGIES.to_vec(), |strategy| vec![strategy])
        {
            row(&strategy.to_string(), self.pool(strategy), true)?;
        }
        if let (Some(gpu), None) = (&self.gpu, self.options.strategy) {
            // A pass of this one takes seconds, and each is like the last.
            let plain = DriverAllocator::plain(gpu)
                .and_then(|plain| self.measure("cuMemAlloc", &plain, passes.min(2)));
            row("cuMemAlloc", plain, false)?;
            let ordered = DriverAllocator::stream_ordered(gpu)
                .and_then(|pool| self.measure("cuMemAllocAsync", &pool, passes));
            row("cuMemAllocAsync", ordered, false)?;
        }
        if !self.trace.failures.is_empty() {
            writeln!(
                out,
                "\nRequests that failed in the recording are left out, so the program may need more."
            )?;
        }
        if self.options.reserve.is_some() {
            writeln!(out, "\nTaking the reserve at start-up is not counted.")?;
        }
        failure.map_or(Ok(()), |failure| Err(failure.into()))
    }
}
