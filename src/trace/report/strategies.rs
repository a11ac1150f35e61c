//! What a strategy does with a trace when nothing else is set.

use serde::Serialize;

use super::blocks::Block;
use super::curve::Curve;
use super::map::{Drawn, Map};
use super::simulate::{Figures, Simulator};
use crate::{Builder, Strategy};

#[derive(Serialize)]
pub struct Run {
    #[serde(skip)]
    pub strategy: Strategy,
    pub name: String,
    /// The curve and the map show the first pass, as far as it came.
    held: Curve,
    map: Map,
    /// How many of the first pass's allocations were served.
    served: usize,
    pub figures: Option<Figures>,
    pub error: Option<String>,
}

impl Run {
    pub fn new(simulator: &Simulator, strategy: Strategy, blocks: &[Block], drawn: &Drawn) -> Self {
        let mut held = Curve::new(simulator.trace);
        let mut addresses = Vec::with_capacity(blocks.len());
        let settings = Builder::default().strategy(strategy);
        let result = simulator.run(settings, simulator.passes, None, |pool, address| {
            held.push(addresses.len(), pool.held_bytes());
            addresses.push(address);
        });
        Self {
            strategy,
            name: strategy.to_string(),
            held,
            map: Map::new(blocks, &addresses, drawn),
            served: addresses.len(),
            error: result.as_ref().err().map(ToString::to_string),
            figures: result.ok(),
        }
    }
}
