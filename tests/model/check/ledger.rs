//! The true state of every physical byte that a program has allocated, apart from any pool.

use std::collections::BTreeMap;
use std::ops::Range;

use cuslab::model::Handle;
use cuslab::model::model::{Clock, Fence, Memory, Model, Scope, covers, join};

type Ranges = Vec<Range<u64>>;

/// Takes `holes` out of `ranges`.
fn cut(ranges: &mut Ranges, holes: &Ranges) {
    for hole in holes {
        let overlaps = |range: &Range<u64>| range.start < hole.end && hole.start < range.end;
        while let Some(at) = ranges.iter().position(overlaps) {
            let range = ranges.swap_remove(at);
            let rest = [range.start..hole.start, hole.end..range.end];
            ranges.extend(rest.into_iter().filter(|rest| !rest.is_empty()));
        }
    }
}

/// The end of each large page, by its start.
#[derive(Default)]
struct LargePages(BTreeMap<u64, u64>);

impl LargePages {
    fn of(memory: &Memory) -> Self {
        Self(memory.large_pages().map(|page| (page.start, page.end)).collect())
    }

    fn around(&self, byte: u64) -> Option<Range<u64>> {
        let (&start, &end) = self.0.range(..=byte).next_back()?;
        (byte < end).then_some(start..end)
    }

    /// `range`, with the whole of the large pages at its ends.
    fn widened(&self, range: &Range<u64>) -> Range<u64> {
        let start = self.around(range.start).map_or(range.start, |page| page.start);
        start..self.around(range.end - 1).map_or(range.end, |page| page.end)
    }
}

/// The bytes of all the whole units and large pages that `ranges` touch, without host pages.
fn measure<'a>(ranges: impl Iterator<Item = &'a Range<u64>>, unit: u64, pages: &LargePages) -> u64 {
    measure_all(ranges.filter(|range| !Memory::is_on_host(range.start)), unit, pages)
}

fn measure_all<'a>(
    ranges: impl Iterator<Item = &'a Range<u64>>,
    unit: u64,
    pages: &LargePages,
) -> u64 {
    let ranges = ranges.map(|range| pages.widened(range));
    let mut units = Vec::from_iter(ranges.map(|it| (it.start / unit, it.end.div_ceil(unit))));
    units.sort_unstable();
    let (mut count, mut reached) = (0, 0);
    for (start, end) in units {
        count += end.saturating_sub(start.max(reached));
        reached = end.max(reached);
    }
    count * unit
}

/// A block's physical bytes. The pool may round a block up, so they are known only within bounds.
struct Extent {
    addresses: Range<u64>,
    least: Ranges,
    most: Ranges,
    /// `None` for a dedicated block, which has whole pages and no more.
    padding: Option<Padding>,
}

/// The bytes that guards and whole host pages may add before a block and after it.
pub type Padding = (u64, u64);

impl Extent {
    fn new(memory: &Memory, address: u64, size: u64, (front, back): Padding) -> Self {
        let least = memory.physical(address, size);
        let mut most = memory.physical(address - front, front + size + size / 8 + 256 + back);
        let is_in_page = least.first().map(|first| Memory::is_in_page(first.start));
        most.retain(|range| Some(Memory::is_in_page(range.start)) == is_in_page);
        Self { addresses: address..address + size, least, most, padding: Some((front, back)) }
    }

    fn exact(memory: &Memory, addresses: Range<u64>) -> Self {
        let least = memory.physical(addresses.start, addresses.end - addresses.start);
        Self { addresses, most: least.clone(), least, padding: None }
    }

    /// The bytes that are behind the same addresses now.
    fn found_again(&self, memory: &Memory) -> Self {
        let Range { start, end } = self.addresses;
        match self.padding {
            Some(padding) => Self::new(memory, start, end - start, padding),
            None => Self::exact(memory, start..end),
        }
    }
}

/// A stream that a free must wait for, or may.
#[derive(Clone, Copy)]
pub struct Tie {
    pub stream: u64,
    pub handle: Handle,
    /// False if the pool is free to ignore the stream.
    pub required: bool,
    /// Whether the pool can record a fence on the stream inside the free.
    pub fenceable: bool,
    /// Whether the pool can know the stream again when a later call names it.
    pub identified: bool,
}

impl Tie {
    fn is_in(&self, scope: Scope) -> bool {
        match scope {
            Scope::Stream(stream) => self.identified && stream == self.stream,
            Scope::Blocking => matches!(self.handle, Handle::NULL | Handle::PER_THREAD),
            Scope::Context => true,
        }
    }
}

struct Free {
    extent: Extent,
    /// What fences inside the free would have covered, with the null stream's implicit ordering.
    work: Clock,
    /// The least that the pool must prove finished.
    needs_proof: Clock,
    finished: bool,
    /// The graphs that own the bytes.
    graphs: Vec<u64>,
    /// The streams that the pool could not fence in the free, and has not fenced since.
    unfenced: Vec<Tie>,
    /// What its later fences on such streams cover, until it can prove that finished.
    fenced_late: Option<Clock>,
    /// The streams that have had no fence in the free or since. An earlier fence may happen to
    /// cover the same work, but the pool cannot know that.
    held_back: Vec<Tie>,
}

impl Free {
    /// Whether rule 3 leaves these bytes out.
    fn is_exception(&self) -> bool {
        !self.graphs.is_empty() || !self.unfenced.is_empty() || self.fenced_late.is_some()
    }

    fn is_busy(&self) -> bool {
        !self.finished || self.is_exception()
    }

    /// Whether a pool that has proved `proven` knows that the free has finished.
    fn is_known_finished(&self, proven: &Clock) -> bool {
        self.held_back.is_empty() && covers(proven, &self.needs_proof)
    }
}

#[derive(Default)]
pub struct Ledger {
    /// The live blocks, by address.
    live: BTreeMap<u64, Extent>,
    frees: Vec<Free>,
    pages: LargePages,
    /// The streams that the pool has leased without their id. It cannot tell whose such a fence is.
    pub blurred: Vec<u64>,
}

impl Ledger {
    pub fn allocated(&mut self, memory: &Memory, address: u64, size: u64, padding: Padding) {
        self.pages = LargePages::of(memory);
        self.add(Extent::new(memory, address, size, padding));
    }

    /// Whether a graph owns some of the freed bytes behind these addresses.
    pub fn is_scratch(&self, memory: &Memory, address: u64, size: u64) -> bool {
        let mut owned = self
            .frees
            .iter()
            .filter(|free| !free.graphs.is_empty())
            .flat_map(|free| &free.extent.most);
        let parts = memory.physical(address, size);
        owned.any(|range| parts.iter().any(|it| it.start < range.end && range.start < it.end))
    }

    /// The size of the largest large page that the live block at `address` lies on, or 0.
    pub fn large_page_under(&self, address: u64) -> u64 {
        let ends = self.live[&address].least.iter().flat_map(|it| [it.start, it.end - 1]);
        ends.filter_map(|byte| self.pages.around(byte))
            .map(|it| it.end - it.start)
            .fold(0, u64::max)
    }

    /// A dedicated block now has `len` bytes of pages. What it has given up is freed behind `ties`.
    pub fn resized(
        &mut self,
        model: &Model,
        address: u64,
        len: u64,
        ties: &[Tie],
        graphs: Vec<u64>,
    ) {
        let end = address + len;
        if let Some(before) = self.live.remove(&address).filter(|it| it.addresses.end > end) {
            self.live.insert(end, Extent::exact(&model.memory, end..before.addresses.end));
            self.freed(model, end, ties, graphs);
        }
        self.add(Extent::exact(&model.memory, address..end));
    }

    /// The new block takes the place of the freed bytes that it reuses.
    fn add(&mut self, extent: Extent) {
        for free in &mut self.frees {
            cut(&mut free.extent.least, &extent.most);
            // Graphs may share their scratch, and each of them goes on owning it.
            if free.graphs.is_empty() {
                cut(&mut free.extent.most, &extent.least);
            }
        }
        self.live.insert(extent.addresses.start, extent);
    }

    /// A sleep waits for all work, and gives back all freed bytes that no graph owns.
    pub fn fell_asleep(&mut self) {
        self.frees.retain(|free| !free.graphs.is_empty());
    }

    /// Every block has other pages after a sleep.
    pub fn woke(&mut self, memory: &Memory) {
        self.live.values_mut().for_each(|extent| *extent = extent.found_again(memory));
        for free in &mut self.frees {
            free.extent = Extent { least: Vec::new(), ..free.extent.found_again(memory) };
        }
    }

    /// Finds the pages that are now under the freed blocks of `graph`.
    pub fn remapped(&mut self, memory: &Memory, graph: u64) {
        for free in self.frees.iter_mut().filter(|free| free.graphs.contains(&graph)) {
            let most = free.extent.found_again(memory).most;
            if most != free.extent.most {
                (free.extent.least, free.extent.most) = (Vec::new(), most);
            }
        }
    }

    pub fn freed(&mut self, model: &Model, address: u64, ties: &[Tie], graphs: Vec<u64>) {
        let extent = self.live.remove(&address).expect("the block is live");
        let (mut work, mut needs_proof) = (Clock::new(), Clock::new());
        for tie in ties {
            join(&mut work, &model.fenced(tie.stream));
            if tie.required {
                join(&mut needs_proof, &model.queued(tie.stream));
            }
        }
        // What rounding may have added to an earlier block would otherwise stay after each reuse.
        for free in self.frees.iter_mut().filter(|free| free.extent.least.is_empty()) {
            if !free.is_exception() && covers(&work, &free.work) {
                cut(&mut free.extent.most, &extent.most);
            }
        }
        self.frees.push(Free {
            extent,
            work,
            needs_proof,
            finished: false,
            graphs,
            unfenced: ties.iter().filter(|tie| !tie.fenceable).copied().collect(),
            fenced_late: None,
            held_back: ties.iter().filter(|tie| tie.required).copied().collect(),
        });
    }

    /// Takes note of one of the pool's fences.
    pub fn fenced(&mut self, fence: &Fence) {
        if matches!(fence.scope, Scope::Stream(stream) if self.blurred.contains(&stream)) {
            return;
        }
        for free in &mut self.frees {
            free.held_back.retain(|tie| !tie.is_in(fence.scope));
            if free.unfenced.iter().any(|tie| tie.is_in(fence.scope)) {
                free.unfenced.retain(|tie| !tie.is_in(fence.scope));
                join(free.fenced_late.get_or_insert_default(), &fence.work);
            }
        }
    }

    /// Finds what has finished, and forgets the frees that no rule can ask about again.
    pub fn update(&mut self, model: &Model) {
        let proven = &model.watch.as_ref().expect("the model is watched").proven;
        let mut provable = None;
        self.pages = LargePages::of(&model.memory);
        self.frees.retain_mut(|free| {
            free.finished = free.finished || model.has_finished(&free.work);
            free.graphs.retain(|&graph| model.has_graph(graph));
            free.fenced_late.take_if(|late| {
                model.has_finished(late)
                    && covers(provable.get_or_insert_with(|| model.provable()), late)
            });
            !free.extent.most.is_empty() && (free.is_busy() || !free.is_known_finished(proven))
        });
    }

    fn live_and(&self, counts: fn(&Free) -> bool) -> impl Iterator<Item = &Range<u64>> {
        let frees = self.frees.iter().filter(move |free| counts(free)).map(|free| &free.extent);
        self.live.values().chain(frees).flat_map(|extent| &extent.most)
    }

    /// The most that live blocks can touch, in whole units.
    pub fn live(&self, unit: u64) -> u64 {
        measure(self.live_and(|_| false), unit, &self.pages)
    }

    /// The same with the exceptions to rule 3.
    pub fn live_or_excepted(&self, unit: u64) -> u64 {
        measure(self.live_and(Free::is_exception), unit, &self.pages)
    }

    /// The host pages that those two touch.
    pub fn kept_on_host(&self, unit: u64) -> u64 {
        measure_all(self.live_and(Free::is_exception), unit, &self.pages)
            - self.live_or_excepted(unit)
    }

    /// The same with unfinished frees too.
    pub fn busy(&self, unit: u64) -> u64 {
        measure(self.live_and(Free::is_busy), unit, &self.pages)
    }

    /// For a pool of fixed slabs: the bytes of the slabs that it cannot know to be wholly finished, and the
    /// longest run of whole units in any slab that it can know to be finished.
    pub fn slabs(&self, model: &Model, unit: u64) -> (u64, u64) {
        let provable = model.provable();
        let unproven = self.frees.iter().filter(|free| !free.is_known_finished(&provable));
        let unproven = unproven.flat_map(|free| &free.extent.most);
        let widened = |it: &Range<u64>| it.start / unit * unit..it.end.next_multiple_of(unit);
        let in_use: Ranges = self.live_and(Free::is_busy).chain(unproven).map(widened).collect();
        model.memory.allocations().fold((0, 0), |(busy, longest), slab| {
            let mut holes = vec![slab.clone()];
            cut(&mut holes, &in_use);
            let len = |range: &Range<u64>| range.end - range.start;
            let is_busy = holes.first() != Some(&slab);
            (
                busy + if is_busy { len(&slab) } else { 0 },
                holes.iter().map(len).fold(longest, u64::max),
            )
        })
    }

    /// The units that are not busy, and hold finished bytes that the pool cannot prove finished.
    pub fn unproven(&self, model: &Model, unit: u64) -> u64 {
        let mut provable = None;
        let unproven = self.frees.iter().filter(|free| {
            !free.is_busy()
                && !covers(provable.get_or_insert_with(|| model.provable()), &free.needs_proof)
        });
        let ranges: Vec<_> = unproven.flat_map(|free| &free.extent.least).collect();
        if ranges.is_empty() {
            return 0;
        }
        measure(self.live_and(Free::is_busy).chain(ranges), unit, &self.pages) - self.busy(unit)
    }
}
