//! Long-lived buffers that each request reads on a new stream. Nothing may pile up on them.

use cuslab::{Buffer, Pool};

use crate::costs::host_bytes;
use crate::hooks;
use crate::rig::*;

tests! {
    anywhere: [],
    stand_in: [
        recorded_weights_cost_the_same_for_every_request,
        recorded_weights_cost_the_same_while_cudarc_orders_nothing,
        copied_weights_cost_the_same_for_every_request,
        copied_weights_cost_the_same_while_cudarc_orders_nothing,
        weights_copied_on_unknown_streams_cost_the_same_for_every_request,
        weights_copied_on_unknown_streams_cost_the_same_while_cudarc_orders_nothing,
    ],
}

const WEIGHT: usize = 256;

/// A request waits for its stream after this many weights, because the stand-in compares each access
/// with all unfinished ones.
const LAYER: usize = 25;

/// The numbers of requests and of weights.
type Size = (usize, usize);
const FULL: Size = (2000, 300);
const SMALL: Size = (1000, 50);

/// Costs are taken over this many requests, so that the pool may clean up in batches.
const WINDOW: usize = 100;

/// The driver calls of one window, and the most that was alive after any of its requests.
#[derive(Debug, Default)]
struct Cost {
    calls: u64,
    streams: u64,
    events: u64,
    host_bytes: isize,
}

impl Cost {
    fn of_a_window(request: impl Fn() -> Outcome) -> Outcome<Self> {
        let mut cost = Self::default();
        for _ in 0..WINDOW {
            let (outcome, calls) = hooks::calls_in(&request);
            outcome?;
            let alive = hooks::alive();
            let count = |kind| alive.get(kind).copied().unwrap_or(0);
            cost.calls += calls.values().sum::<u64>();
            cost.streams = cost.streams.max(count("streams"));
            cost.events = cost.events.max(count("events"));
            cost.host_bytes = cost.host_bytes.max(host_bytes());
        }
        Ok(cost)
    }

    /// The margins are less than what piles up if each request leaves a stream or an event behind, or
    /// a pointer on each weight.
    fn is_level_with(&self, first: &Self) -> bool {
        self.calls <= first.calls + first.calls / 4
            && self.streams <= first.streams + 64
            && self.events <= first.events + first.events / 4 + 64
            && self.host_bytes <= first.host_bytes + 256 * KIB as isize
    }
}

/// Serves each request on a new stream, and compares every window with the first warm one.
fn assert_costs_stay_level(
    rig: &Rig,
    (requests, weights): Size,
    read: fn(&Rig, &Pool, &Stream, &[Buffer<u8>]) -> Outcome,
) -> Outcome {
    let ([home], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let gpu = pool.on(&home);
    let weights = (0..weights).map(|_| gpu.clone_htod(&[7u8; WEIGHT]));
    let weights = weights.collect::<Result<Vec<_>, _>>()?;
    home.synchronize()?;
    let request = || {
        let [stream] = rig.streams();
        for layer in weights.chunks(LAYER) {
            read(rig, &pool, &stream, layer)?;
            stream.synchronize()?;
        }
        Ok(())
    };
    Cost::of_a_window(request)?;
    let first = Cost::of_a_window(request)?;
    for served in (3 * WINDOW..=requests).step_by(WINDOW) {
        let cost = Cost::of_a_window(request)?;
        assert!(cost.is_level_with(&first), "{first:?} became {cost:?} after {served} requests");
    }
    Ok(())
}

fn record_and_launch(rig: &Rig, _: &Pool, stream: &Stream, weights: &[Buffer<u8>]) -> Outcome {
    for weight in weights {
        weight.record_stream(stream)?;
        rig.check(stream, weight, 7)?;
    }
    Ok(())
}

fn copy(rig: &Rig, pool: &Pool, stream: &Stream, weights: &[Buffer<u8>]) -> Outcome {
    let mut copy = uninit(&pool.on(stream), WEIGHT)?;
    weights.iter().try_for_each(|weight| stream.memcpy_dtod(weight, &mut copy))?;
    Ok(rig.check(stream, &copy, 7)?)
}

/// The pool gets no handle on the stream, and sees it only during the copies.
fn copy_to_a_slice(rig: &Rig, _: &Pool, stream: &Stream, weights: &[Buffer<u8>]) -> Outcome {
    let mut copy = stream.alloc_zeros::<u8>(WEIGHT)?;
    weights.iter().try_for_each(|weight| stream.memcpy_dtod(weight, &mut copy))?;
    Ok(rig.check(stream, &copy, 7)?)
}

fn recorded_weights_cost_the_same_for_every_request(rig: &Rig) -> Outcome {
    assert_costs_stay_level(rig, FULL, record_and_launch)
}

fn recorded_weights_cost_the_same_while_cudarc_orders_nothing(rig: &Rig) -> Outcome {
    rig.order_by_hand();
    assert_costs_stay_level(rig, SMALL, record_and_launch)
}

fn copied_weights_cost_the_same_for_every_request(rig: &Rig) -> Outcome {
    assert_costs_stay_level(rig, SMALL, copy)
}

fn copied_weights_cost_the_same_while_cudarc_orders_nothing(rig: &Rig) -> Outcome {
    rig.order_by_hand();
    assert_costs_stay_level(rig, FULL, copy)
}

fn weights_copied_on_unknown_streams_cost_the_same_for_every_request(rig: &Rig) -> Outcome {
    assert_costs_stay_level(rig, SMALL, copy_to_a_slice)
}

fn weights_copied_on_unknown_streams_cost_the_same_while_cudarc_orders_nothing(
    rig: &Rig,
) -> Outcome {
    rig.order_by_hand();
    assert_costs_stay_level(rig, SMALL, copy_to_a_slice)
}
