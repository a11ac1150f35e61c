//! A sparse set of numbers that knows its lowest: bitmaps of three levels, built on demand.

use bitvec::array::BitArray;

type Word = BitArray<usize>;
const WORD: usize = usize::BITS as usize;
const ROOT: u64 = (WORD * WORD * WORD) as u64;

/// A bit is set in `used` while the entry with its number has a member.
struct Level<T> {
    used: Word,
    entries: [T; WORD],
}

impl<T: Default> Default for Level<T> {
    fn default() -> Self {
        Self { used: Word::ZERO, entries: std::array::from_fn(|_| T::default()) }
    }
}

type Root = Level<Option<Box<Level<Word>>>>;

#[derive(Default)]
pub struct Bitmap {
    /// Sorted by the first number that each covers.
    roots: Vec<(u64, Box<Root>)>,
    /// How many bits are set.
    count: usize,
    /// It has no bit, since most sets have one member at most.
    lowest: Option<u64>,
}

/// The first number of a number's root, and its place in each level.
#[inline(always)]
fn split(number: u64) -> (u64, [usize; 3]) {
    let rest = (number % ROOT) as usize;
    (number - rest as u64, [rest / WORD / WORD, rest / WORD % WORD, rest % WORD])
}

fn join(base: u64, [leaf, word, bit]: [usize; 3]) -> u64 {
    base + ((leaf * WORD + word) * WORD + bit) as u64
}

#[inline(always)]
fn first(word: Word) -> usize {
    word.data.trailing_zeros() as usize % WORD
}

impl Bitmap {
    #[inline(always)]
    pub fn lowest(&self) -> Option<u64> {
        self.lowest
    }

    #[inline(always)]
    fn position(&self, base: u64) -> Result<usize, usize> {
        self.roots.binary_search_by_key(&base, |&(base, _)| base)
    }

    #[inline(always)]
    pub fn insert(&mut self, number: u64) {
        if let Some(old) = self.lowest.replace(number) {
            self.lowest = Some(old.min(number));
            self.set(old.max(number));
        }
    }

    pub fn contains(&self, number: u64) -> bool {
        let (base, [leaf, word, bit]) = split(number);
        let words = self.position(base).ok().and_then(|at| self.roots[at].1.entries[leaf].as_ref());
        self.lowest == Some(number) || words.is_some_and(|words| words.entries[word][bit])
    }

    /// Whether it was a member.
    #[inline(always)]
    pub fn remove(&mut self, number: u64) -> bool {
        if self.lowest != Some(number) {
            return self.count > 0 && self.clear(number);
        }
        self.lowest = if self.count > 0 { self.take_first() } else { None };
        true
    }

    fn take_first(&mut self) -> Option<u64> {
        let (base, root) = self.roots.iter().find(|(_, root)| root.used.data != 0)?;
        let words = root.entries[first(root.used)].as_ref()?;
        let number = join(
            *base,
            [first(root.used), first(words.used), first(words.entries[first(words.used)])],
        );
        self.clear(number).then_some(number)
    }

    #[inline(always)]
    fn set(&mut self, number: u64) {
        let (base, [leaf, word, bit]) = split(number);
        let at = self.position(base).unwrap_or_else(|at| self.add_root(at, base));
        let root = &mut self.roots[at].1;
        root.used.set(leaf, true);
        let leaf = root.entries[leaf].get_or_insert_with(new);
        leaf.used.set(word, true);
        leaf.entries[word].set(bit, true);
        self.count += 1;
    }

    #[cold]
    fn add_root(&mut self, at: usize, base: u64) -> usize {
        self.roots.insert(at, (base, new()));
        at
    }

    #[inline(always)]
    fn clear(&mut self, number: u64) -> bool {
        let (base, [leaf, word, bit]) = split(number);
        let Ok(at) = self.position(base) else {
            return false;
        };
        let root = &mut *self.roots[at].1;
        let Some(words) = root.entries[leaf].as_mut().filter(|words| words.entries[word][bit])
        else {
            return false;
        };
        words.entries[word].set(bit, false);
        words.used.set(word, words.entries[word].data != 0);
        root.used.set(leaf, words.used.data != 0);
        self.count -= 1;
        true
    }

    pub fn for_each(&self, mut visit: impl FnMut(u64)) {
        self.lowest.into_iter().for_each(&mut visit);
        for (base, root) in &self.roots {
            for (leaf, words) in
                root.used.iter_ones().filter_map(|leaf| Some((leaf, root.entries[leaf].as_ref()?)))
            {
                for word in words.used.iter_ones() {
                    words.entries[word]
                        .iter_ones()
                        .for_each(|bit| visit(join(*base, [leaf, word, bit])));
                }
            }
        }
    }
}

#[cold]
fn new<T: Default>() -> Box<T> {
    Box::default()
}
