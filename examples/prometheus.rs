//! A pool's figures in Prometheus's text format. A server returns this text from its `/metrics` handler.

use std::fmt;

use cuslab::Pool;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType::{Counter, Gauge};
use prometheus_client::registry::Registry;

const MIB: usize = 1 << 20;

/// Reads the statistics once for each scrape.
#[derive(Debug)]
struct Figures(Pool);

impl Collector for Figures {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let stats = self.0.stats();
        let gauges = [
            ("live_bytes", "Requested and not freed", stats.live_bytes),
            ("pending_bytes", "Freed behind unfinished work", stats.pending_bytes),
            ("cached_bytes", "Free inside the pool", stats.cached_bytes),
            ("held_bytes", "Taken from the driver", stats.held_bytes),
            ("overflow_bytes", "Mapped from the host", stats.overflow_bytes),
        ];
        let limit = stats.limit.map(|limit| ("limit_bytes", "The most that may be held", limit));
        for (name, help, bytes) in gauges.into_iter().chain(limit) {
            encoder.encode_descriptor(name, help, None, Gauge)?.encode_gauge(&(bytes as i64))?;
        }

        let counters = [
            ("allocations", "Requests that were served", stats.allocations as f64),
            ("failed_allocations", "Requests that failed", stats.failed_allocations as f64),
            ("stream_waits", "Waits of a stream for freed memory", stats.stream_waits as f64),
            ("host_waits", "Waits of the host for freed memory", stats.host_waits as f64),
            ("host_wait_seconds", "The time of those waits", stats.host_wait_nanos as f64 / 1e9),
        ];
        for (name, help, count) in counters {
            let mut metric = encoder.encode_descriptor(name, help, None, Counter)?;
            metric.encode_counter::<NoLabelSet, _, f64>(&count, None)?;
        }

        let mut family =
            encoder.encode_descriptor("label_live_bytes", "Live bytes by label", None, Gauge)?;
        for (label, &bytes) in &stats.live_bytes_by_label {
            family.encode_family(&[("label", label.as_str())])?.encode_gauge(&(bytes as i64))?;
        }
        Ok(())
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let pool = Pool::builder().limit(64 * MIB).open(0)?;
    let mut registry = Registry::with_prefix("cuslab");
    registry.register_collector(Box::new(Figures(pool.clone())));

    let gpu = pool.on(&pool.context().default_stream());
    let _weights = gpu.labeled("weights").alloc_zeros::<u8>(32 * MIB)?;
    let caches = gpu.labeled("KV cache");
    let requests = (0..4).map(|_| caches.alloc_zeros::<u8>(10 * MIB));
    let served: Vec<_> = requests.filter_map(Result::ok).collect();
    eprintln!("{} of 4 requests fit under the limit", served.len());

    let mut page = String::new();
    text::encode(&mut page, &registry)?;
    print!("{page}");
    Ok(())
}
