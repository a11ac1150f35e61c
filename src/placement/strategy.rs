//! The strategies, and what every one of them can do.

use super::Span;

/// How a pool chooses the address of a block.
///
/// All strategies share the same stream ordering and the same slabs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Strategy {
    /// The lowest address that fits, in logarithmic time. Often the tightest.
    FirstFit,
    /// Power-of-two blocks that give back their unused tail.
    Buddy,
    /// Size classes in front of a segregated fit, in constant time. The fastest.
    #[default]
    Caching,
}

impl Strategy {
    pub(crate) const ALL: [Self; 3] = [Self::FirstFit, Self::Buddy, Self::Caching];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::FirstFit => "first-fit",
            Self::Buddy => "buddy",
            Self::Caching => "caching",
        }
    }
}

/// A span that a heap has handed out. It may be longer than was asked for.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    pub span: Span,
    /// Where the heap keeps its record of the block, if it keeps one.
    pub node: u32,
}

impl From<Span> for Block {
    fn from(span: Span) -> Self {
        Self { span, node: 0 }
    }
}

/// What every strategy can do.
pub trait Placement {
    /// Hands out at least `len` bytes. A strategy may miss a fit that [`Self::claim`] can take.
    fn alloc(&mut self, len: u64, align: u64) -> Option<Block>;

    /// Hands out exactly `span`, if all of it is free.
    fn claim(&mut self, span: Span) -> Option<Block>;

    /// Takes over a span that the heap does not have.
    fn add(&mut self, span: Span);

    /// Takes back a block that this heap handed out.
    #[inline(always)]
    fn free(&mut self, block: Block) {
        self.add(block.span);
    }

    /// Gives up a block that this heap handed out. It can come back only through [`Self::add`].
    fn forget(&mut self, _block: Block) {}

    /// The whole free span that has the byte at `offset`.
    fn hole_at(&mut self, offset: u64) -> Option<Span>;

    /// The longest free span, or one of about that length.
    fn longest(&mut self) -> Option<Span>;

    /// The free spans, in any order and not always merged.
    fn spans(&self) -> Vec<Span>;

    /// Gives up all free spans.
    fn drain(&mut self) -> Vec<Span>;
}
