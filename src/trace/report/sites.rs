//! Call sites: which line of the program holds the memory.
//!
//! A block's call site is the innermost frame of the user's own code. If its call stack has none,
//! the most telling library frame stands in.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use serde::Serialize;

use super::blocks::Block;
use super::rows::listed;
use crate::trace::read::origins::{Frame, OriginId, Origins, Text};

const LISTED_SITES: usize = 15;
const NAMED_KEEPERS: usize = 5;
const STACKS_OF_SITE: usize = 3;
/// The most frames that are shown of the user's code, and of libraries, in one call stack.
const SHOWN_FRAMES: usize = 12;
const SHOWN_CHARACTERS: usize = 200;
/// The most call stacks that the page holds in full. Of the others it holds only the call site.
const MOST_STACKS: usize = 500;

/// Parts of a path that show an installed library, a compiler's output or Python itself.
const LIBRARY_PATHS: [&str; 15] = [
    "/site-packages/",
    "/dist-packages/",
    "/lib/python",
    "/<frozen ",
    "/<eval_with_key>",
    "/torchinductor_",
    "/torch/_",
    "/torch/autograd/",
    "/torch/cuda/",
    "/torch/nn/",
    "/torch/optim/",
    "/torch/utils/",
    "/.cargo/registry/",
    "/.cargo/git/",
    "/rustc/",
];

/// Whose code a frame is in. The first is the most telling.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Code {
    User,
    Library,
    /// A step of autograd. The backward pass runs on a thread that has no Python frames.
    Backward,
    Native,
}

fn code_of(file: &str, function: &str) -> Code {
    let path = format!("/{}", file.replace('\\', "/"));
    let extension = path.rsplit('.').next().unwrap_or_default();
    let native = ["c", "cc", "cpp", "cu", "cuh", "h", "hpp", "so", "S"];
    if ["", "??"].contains(&file) || native.contains(&extension) {
        if function.contains("Backward") { Code::Backward } else { Code::Native }
    } else if LIBRARY_PATHS.iter().any(|part| path.contains(part)) {
        Code::Library
    } else {
        Code::User
    }
}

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

    fn site(&mut self, id: OriginId) -> (Option<Frame>, Text) {
        let origin = self.origins.get(id);
        (origin.frames.iter().copied().min_by_key(|&frame| self.code(frame)), origin.label)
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
    /// Those that have the most at the peak.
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

        let rest = sites.split_off(listed(sites.len(), LISTED_SITES));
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

    /// The descriptions of the listed sites that keep the most to the end, each with its bytes.
    pub fn keepers(&self) -> impl Iterator<Item = (usize, u64)> {
        let kept = |site: &Site| Some((site.stacks.first()?.0?, site.counts.kept_bytes));
        let mut sites = Vec::from_iter(self.listed.iter().filter_map(kept).filter(|it| it.1 > 0));
        sites.sort_by_key(|&(_, bytes)| Reverse(bytes));
        sites.into_iter().take(NAMED_KEEPERS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_users_code_is_told_from_libraries() {
        for (file, function, code) in [
            ("train.py", "step", Code::User),
            ("/home/a/torch/model.py", "forward", Code::User),
            ("<ipython-input-3-1f>", "<module>", Code::User),
            ("src/main.rs", "", Code::User),
            ("/env/lib/python3.12/runpy.py", "_run_code", Code::Library),
            (r"C:\env\Lib\site-packages\timm\vit.py", "forward", Code::Library),
            ("torch/nn/modules/linear.py", "forward", Code::Library),
            ("<frozen runpy>", "_run_code", Code::Library),
            ("/home/a/.cargo/registry/src/x/candle/src/lib.rs", "", Code::Library),
            ("??", "torch::autograd::generated::MmBackward0::apply", Code::Backward),
            ("CUDACachingAllocator.cpp", "malloc", Code::Native),
            ("", "torch::unwind::unwind()", Code::Native),
        ] {
            assert!(code_of(file, function) == code, "{file}");
        }
    }
}
