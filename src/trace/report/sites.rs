//! Call sites: which line of the program holds the memory.
//!
//! A block's call site is the innermost frame of the user's own code. If its call stack has none,
//! the most telling library frame stands in.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use serde::Serialize;

use super::blocks::Block;
use super::code::{Code, code_of};
use super::rows::listed;
use crate::trace::read::origins::{Frame, OriginId, Origins, Text};

const LISTED_SITES: usize = 15;
/// This many of those that keep the most to the end are listed too.
const LISTED_KEEPERS: usize = 5;
const STACKS_OF_SITE: usize = 3;
/// The most frames that are shown of the user's code, and of libraries, in one call stack.
const SHOWN_FRAMES: usize = 12;
const SHOWN_CHARACTERS: usize = 200;
/// The most call stacks that the page holds in full. Of the others it holds only the call site.
const MOST_STACKS: usize = 500;

/// Keeps the end of a long text, which for a path is the file's name.
pub fn shortened(text: &str) -> String {
    match text.char_indices().nth_back(SHOWN_CHARACTERS) {
        Some((start, _)) => format!("…{}", &text[start..]),
        None => text.to_owned(),
    }
}

/// What the page shows of an origin.
#[derive(Serialize)]
pub struct Described {
    /// It is empty if there are no frames.
    pub(super) site: String,
    pub(super) label: String,
    /// The user's frames and then the others, each list from the innermost call outwards.
    user: Vec<String>,
    library: Vec<String>,
    /// How many frames the lists leave out.
    omitted: usize,
}

/// A call site and a label.
pub type SiteKey = (Option<Frame>, Text);

/// Finds call sites, and gathers the descriptions that the page will need.
pub struct Describer<'a> {
    origins: &'a Origins,
    codes: HashMap<Frame, Code>,
    indices: HashMap<OriginId, usize>,
    pub described: Vec<Described>,
}

impl<'a> Describer<'a> {
    pub fn new(origins: &'a Origins) -> Self {
        Self { origins, codes: HashMap::new(), indices: HashMap::new(), described: Vec::new() }
    }

    fn code(&mut self, frame: Frame) -> Code {
        let [file, function] = [frame.file, frame.function].map(|text| self.origins.text(text));
        *self.codes.entry(frame).or_insert_with(|| code_of(&shortened(file), &shortened(function)))
    }

    pub fn site(&mut self, id: OriginId) -> SiteKey {
        let origin = self.origins.get(id);
        (origin.frames.iter().copied().min_by_key(|&frame| self.code(frame)), origin.label)
    }

    /// One line that says who made a request, or `None` if the trace does not say.
    pub fn name(&mut self, id: OriginId) -> Option<String> {
        let (frame, label) = self.site(id);
        let site = frame.map(|frame| self.frame_text(frame)).unwrap_or_default();
        let parts = Vec::from_iter(
            [shortened(self.origins.text(label)), site].into_iter().filter(|it| !it.is_empty()),
        );
        (!parts.is_empty()).then(|| parts.join(" at "))
    }

    fn frame_text(&self, Frame { file, line, function }: Frame) -> String {
        let [file, function] = [file, function].map(|text| shortened(self.origins.text(text)));
        let place = if line == 0 { file } else { format!("{file}:{line}") };
        match (&place[..], &function[..]) {
            (_, "") => place,
            ("" | "??", _) => function,
            _ => format!("{place} in {function}"),
        }
    }

    /// The index of the origin's description, or `None` if there is nothing to describe. Callers
    /// ask for the most important origins first.
    pub fn describe(&mut self, id: OriginId) -> Option<usize> {
        if id == OriginId::default() || self.indices.contains_key(&id) {
            return self.indices.get(&id).copied();
        }
        let (site, label) = self.site(id);
        let frames = &self.origins.get(id).frames;
        let (mut user, mut library) = (Vec::new(), Vec::new());
        if self.described.len() < MOST_STACKS {
            let mut ordered = frames.to_vec();
            ordered.sort_by_key(|&frame| self.code(frame));
            for frame in ordered {
                let list = if self.code(frame) == Code::User { &mut user } else { &mut library };
                if list.len() < SHOWN_FRAMES {
                    list.push(self.frame_text(frame));
                }
            }
        }
        self.indices.insert(id, self.described.len());
        self.described.push(Described {
            site: site.map(|frame| self.frame_text(frame)).unwrap_or_default(),
            label: shortened(self.origins.text(label)),
            omitted: frames.len() - user.len() - library.len(),
            user,
            library,
        });
        Some(self.described.len() - 1)
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Counts {
    bytes_at_peak: u64,
    blocks_at_peak: u64,
    bytes_in_all: u128,
    allocations: u64,
    kept_bytes: u64,
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.bytes_at_peak += other.bytes_at_peak;
        self.blocks_at_peak += other.blocks_at_peak;
        self.bytes_in_all += other.bytes_in_all;
        self.allocations += other.allocations;
        self.kept_bytes += other.kept_bytes;
    }
}

/// The blocks that have one call site and one label.
#[derive(Default, Serialize)]
struct Site {
    #[serde(flatten)]
    counts: Counts,
    /// Its largest call stacks, each as a description and the bytes at the peak.
    stacks: Vec<(Option<usize>, u64)>,
}

#[derive(Serialize)]
pub struct Sites {
    /// Those that have the most at the peak, and then those that keep the most to the end.
    listed: Vec<Site>,
    other_count: usize,
    others: Counts,
}

impl Sites {
    pub fn new(blocks: &[Block], peak_time: u32, describer: &mut Describer) -> Self {
        let mut by_origin = BTreeMap::<OriginId, Counts>::new();
        for block in blocks {
            let at_peak = u64::from(block.is_live_at(peak_time));
            *by_origin.entry(block.origin).or_default() += Counts {
                bytes_at_peak: at_peak * block.size,
                blocks_at_peak: at_peak,
                bytes_in_all: block.size.into(),
                allocations: 1,
                kept_bytes: u64::from(block.is_kept) * block.size,
            };
        }
        let mut by_site = HashMap::<_, (Counts, Vec<_>)>::new();
        for (id, counts) in by_origin {
            let (total, stacks) = by_site.entry(describer.site(id)).or_default();
            *total += counts;
            stacks.push((Reverse(counts), id));
        }
        let mut sites = Vec::from_iter(by_site.into_values());
        sites.sort_unstable_by_key(|(total, stacks)| (Reverse(*total), stacks[0].1));

        let mut rest = sites.split_off(listed(sites.len(), LISTED_SITES));
        let mut kept =
            Vec::from_iter(sites.iter().chain(&rest).map(|it| (it.0.kept_bytes, it.1[0].1)));
        kept.sort_unstable_by_key(|&(bytes, id)| (Reverse(bytes), id));
        kept.truncate(LISTED_KEEPERS);
        sites.extend(rest.extract_if(.., |it| {
            it.0.kept_bytes > 0 && kept.contains(&(it.0.kept_bytes, it.1[0].1))
        }));
        let mut others = Counts::default();
        rest.iter().for_each(|&(counts, _)| others += counts);
        let site = |(counts, mut stacks): (Counts, Vec<(Reverse<Counts>, OriginId)>)| {
            stacks.sort_unstable();
            let largest = stacks.into_iter().take(STACKS_OF_SITE);
            let stacks = largest.map(|(of, id)| (describer.describe(id), of.0.bytes_at_peak));
            Site { counts, stacks: stacks.collect() }
        };
        Self { listed: sites.into_iter().map(site).collect(), other_count: rest.len(), others }
    }
}
